"""The training loop of `LLM.tune`, from examples to a PEFT folder."""

import dataclasses
import functools
import hashlib
import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jaxtyping import Array

from meshserve.model.adapters.peft import write_peft
from meshserve.model.text.decoder import Decoder
from meshserve.serving.config.tuning import DEFAULT_LEARNING_RATE, TuningSettings
from meshserve.serving.frontend.engine_client import EngineClient
from meshserve.serving.tuning.batches import Batches, MicroBatch
from meshserve.serving.tuning.checkpoints import Checkpoints, open_checkpoints
from meshserve.serving.tuning.examples import TrainingSequence, tokenize, warn_of_unused_keys
from meshserve.serving.tuning.exclusive_access import exclusive_model_access
from meshserve.serving.tuning.gradients import Gradients, LoRAParams
from meshserve.serving.tuning.initialization import initial_weights
from meshserve.serving.util.console import progress_bar
from meshserve.sharding.mesh import sharding

logger = logging.getLogger(__name__)

# These do not change what is learned, so a resumed run may have others.
_SETTINGS_NOT_COMPARED = "checkpoint_steps", "resume", "micro_batch_tokens"
_WEIGHTED = "weighted messages"


class _State(NamedTuple):
    params: LoRAParams
    optimizer: Any


class TuningRun:
    """One call of `LLM.tune`. It checks the settings and the examples before it pauses the engine."""

    def __init__(self, client: EngineClient, settings: TuningSettings, optimizer: Any) -> None:
        self._client = client
        self._settings = settings
        self._config = client.builder.config
        self._info = client.builder.info
        if self._config.enable_lora and settings.rank > self._config.max_lora_rank:
            raise ValueError(f"rank is {settings.rank}, but max_lora_rank is {self._config.max_lora_rank}")
        if optimizer is not None and not isinstance(optimizer, optax.GradientTransformation):
            raise ValueError("optimizer must be an optax.GradientTransformation, such as optax.adamw(1e-4)")
        if optimizer and (settings.learning_rate or settings.warmup_steps):
            raise ValueError("an optimizer brings its own schedule; leave learning_rate and warmup_steps out")
        self._optimizer = optimizer or _adamw(settings)
        self._start = initial_weights(self._info.adaptable, settings)

    def run(self, examples: Mapping[str, Any], output_dir: Path, *, use_tqdm: bool) -> list[float]:
        """Trains or resumes, writes the adapter to `output_dir`, and returns each step's loss."""
        settings = self._settings
        tokenized = tokenize(examples, self._client.builder)
        warn_of_unused_keys(examples, self._client.builder)
        max_tokens = settings.micro_batch_tokens or (512 if self._info.device_kind == "cpu" else 2048)
        batches = Batches(tokenized, settings.batch_size, max_tokens, settings.seed)
        shapes = _State(self._start, jax.eval_shape(self._optimizer.init, self._start))
        with open_checkpoints(output_dir) as checkpoints:
            if not settings.resume:
                checkpoints.clear()
            # The first release ignored the messages' weights, so a run that it began is recognized without them.
            weighted = not checkpoints.lacks(_WEIGHTED)
            at_start = tokenized if weighted else tokenize(examples, self._client.builder, weighted=False)
            fingerprint = self._fingerprint(at_start, shapes) | ({_WEIGHTED: True} if weighted else {})
            state, losses = checkpoints.restore(fingerprint, shapes)
            if losses:
                logger.info("Resuming after step %d.", len(losses))
            if _digest(at_start) != _digest(tokenized):
                logger.warning(
                    "An earlier release began this run, and learned the answers of weight 0 too. They are left out "
                    "from here on; to be rid of them, turn resume off."
                )
            first_batch = Batches(at_start, settings.batch_size, max_tokens, settings.seed)[0]
            with exclusive_model_access(self._client) as model:
                params = self._train(model, state, losses, batches, first_batch, checkpoints, use_tqdm)
            text_module = vision.text_module if (vision := self._client.builder.vision) else "model"
            modules = {f"{text_module}.{name}": weights for name, weights in params.items()}
            write_peft(output_dir, modules, settings.scale * settings.rank, self._config.model)
            checkpoints.clear()
        return losses

    def _train(
        self,
        model: Decoder,
        state: _State,
        losses: list[float],
        batches: Batches,
        first_batch: list[MicroBatch],
        checkpoints: Checkpoints,
        use_tqdm: bool,
    ) -> LoRAParams:
        """Takes the remaining steps, appends their losses to `losses`, and returns the adapter's weights."""
        settings = self._settings
        replicated = sharding(model.placement.mesh)
        first = len(losses)
        gradients = Gradients(model, settings.scale)
        update = jax.jit(functools.partial(_update, self._optimizer), out_shardings=replicated)
        if losses:
            self._require_same_weights(model, first_batch, losses[0], checkpoints, replicated)
        else:
            state = state._replace(optimizer=jax.jit(self._optimizer.init, out_shardings=replicated)(state.params))
        last_saved = first
        state = jax.device_put(state, replicated)
        # The step and its state under one name, so that an interrupt cannot come between them.
        reached = last_saved, state
        try:
            with progress_bar("Tuning", settings.steps, unit="step", initial=first, disable=not use_tqdm) as bar:
                for step in range(first, settings.steps):
                    micro_batches = batches[step]
                    tokens = _learned_tokens(micro_batches)
                    loss, grads = gradients(reached[1].params, micro_batches)
                    losses.append(float(loss) / tokens)
                    if not math.isfinite(losses[-1]):
                        raise ValueError(f"the loss is {losses[-1]} at step {step + 1}; lower the learning rate")
                    reached = step + 1, update(reached[1], grads, tokens)
                    bar.set_postfix_str(f"loss {losses[-1]:.4f}", refresh=False)
                    bar.update()
                    if reached[0] % settings.checkpoint_steps == 0 and reached[0] < settings.steps:
                        checkpoints.save(reached[1], losses)
                        last_saved = reached[0]
            params = jax.device_get(reached[1].params)
            if not all(np.isfinite(matrix).all() for matrix in jax.tree.leaves(params)):
                raise ValueError("the adapter is not finite after the last step; lower the learning rate")
            return params
        except KeyboardInterrupt:
            if reached[0] > last_saved:
                checkpoints.save(reached[1], losses[: reached[0]])
                logger.info("Saved step %d. The same call goes on from there.", reached[0])
            raise

    def _require_same_weights(
        self,
        model: Decoder,
        first: list[MicroBatch],
        stored_loss: float,
        checkpoints: Checkpoints,
        replicated: jax.NamedSharding,
    ) -> None:
        """Checks the base weights by the run's first loss, which the adapter does not yet affect."""
        start = jax.device_put(self._start, replicated)
        # The first release took longrope's long frequencies for short sequences too.
        for always_long in (True, False) if model.config.ropes[0].short else (False,):
            total, _ = Gradients(model, self._settings.scale, always_long=always_long)(start, first)
            loss = float(total) / _learned_tokens(first)
            if math.isclose(loss, stored_loss, rel_tol=1e-3 if self._info.dtype == "float32" else 1e-2):
                return
        raise checkpoints.resume_error(
            f"it had other base weights, whose first loss was {stored_loss:.4f} and not {loss:.4f}"
        )

    def _fingerprint(self, tokenized: list[list[TrainingSequence]], shapes: _State) -> dict[str, Any]:
        state = " ".join(f"{leaf.dtype}{leaf.shape}" for leaf in jax.tree.leaves(shapes))
        settings = {
            name: str(v) for name, v in dataclasses.asdict(self._settings).items() if name not in _SETTINGS_NOT_COMPARED
        }
        return settings | {
            "model": self._config.model,
            "examples": _digest(tokenized),
            "shapes of adapter and optimizer": hashlib.sha256(state.encode()).hexdigest(),
        }


def _digest(tokenized: list[list[TrainingSequence]]) -> str:
    digest = hashlib.sha256()
    for sequence in (sequence for example in tokenized for sequence in example):
        digest.update(sequence.token_ids.tobytes() + sequence.loss_mask.tobytes())
    return digest.hexdigest()


def _learned_tokens(micro_batches: list[MicroBatch]) -> int:
    return sum(len(batch.targets) for batch in micro_batches)


def _adamw(settings: TuningSettings) -> optax.GradientTransformation:
    warmup = settings.steps // 10 if settings.warmup_steps is None else settings.warmup_steps

    def rate(step: Array) -> Array:
        """A linear warm-up and decay, which gives neither the first step nor the last a rate of zero."""
        fraction = jax.numpy.minimum((step + 1) / (warmup + 1), (settings.steps - step) / (settings.steps - warmup))
        return (settings.learning_rate or DEFAULT_LEARNING_RATE) * fraction

    return optax.chain(optax.clip_by_global_norm(1), optax.adamw(rate))


def _update(optimizer: optax.GradientTransformation, state: _State, grads: LoRAParams, tokens: Array) -> _State:
    updates, optimizer_state = optimizer.update(
        jax.tree.map(lambda total: total / tokens, grads), state.optimizer, state.params
    )
    return _State(optax.apply_updates(state.params, updates), optimizer_state)
