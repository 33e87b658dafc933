"""Decides whether a model generates, embeds or classifies, from its files and the user's arguments."""

import re
from dataclasses import replace

from meshserve.model.checkpoints.folder import ModelFolder, StoredConfig
from meshserve.model.pooling.config import CLASSIFY, EMBED, DenseConfig, PoolerConfig, PoolingConfig
from meshserve.model.pooling.sentence_transformers import (
    Modules,
    read_modules,
    read_text_settings,
    read_usual_length,
    reading,
)

GENERATE = "generate"
# By `model_type`, the two layers of an encoder's classifier.
_ENCODER_CLASSIFIERS = {
    "bert": ("pooler.dense", "classifier"),
    "xlm-roberta": ("classifier.dense", "classifier.out_proj"),
}
# By what follows "For" in an architecture's name. An encoder's pretraining head is left out.
_DECODER_HEADS = {"CausalLM": GENERATE, "ConditionalGeneration": GENERATE, "SequenceClassification": CLASSIFY}
_ENCODER_HEADS = {"MaskedLM": EMBED, "PreTraining": EMBED, "SequenceClassification": CLASSIFY}
# vLLM's names for the modes.
POOLING_TYPES = {"CLS": "cls", "LAST": "lasttoken", "MEAN": "mean"}
_SCORE_ACTIVATIONS = {"Identity": None, "Sigmoid": "sigmoid", "Softmax": "softmax"}
_BY_PROBLEM_TYPE = {"regression": None, "multi_label_classification": "sigmoid"}


def read_pooling_config(folder: ModelFolder) -> PoolingConfig | None:
    """How the model pools, or None if it generates."""
    with folder.config_error_context():
        if (task := _task(folder)) == GENERATE:
            return None
        if "text_config" in folder.config or "vision_config" in folder.config:
            raise ValueError("embedding and classifying are not supported for a model that takes images")
        config = _embedder(folder) if task == EMBED else _classifier(folder)
        text_settings = read_text_settings(folder, takes_messages=task == CLASSIFY)
        pooler = replace(config.pooler, usual_length=read_usual_length(folder))
        return _with_choices(replace(config, pooler=pooler, **text_settings), folder.pooling_choices)


def _is_encoder(stored: StoredConfig) -> bool:
    return stored.get("model_type") in _ENCODER_CLASSIFIERS


def _task(folder: ModelFolder) -> str:
    stored = folder.config
    runner = folder.pooling_choices.get("runner", "auto")
    if (convert := folder.pooling_choices.get("convert")) == EMBED:
        return EMBED
    declared = _declared_task(stored)
    if runner == GENERATE:
        if _is_encoder(stored) or declared == CLASSIFY:
            raise ValueError("this model has no head that generates text; leave runner and task out")
        return GENERATE
    kinds = {kind.rpartition(".")[2] for kind, _ in folder.modules}
    if "LogitScore" in kinds or "classifier_from_token" in stored:
        return CLASSIFY
    if convert == CLASSIFY and declared != CLASSIFY:
        raise ValueError(
            "this model has no classifier; name its labels' tokens as classifier_from_token in hf_overrides"
        )
    return EMBED if "Pooling" in kinds or (declared == GENERATE and runner == "pooling") else declared


def _declared_task(stored: StoredConfig) -> str:
    """The task of the head that `architectures` names."""
    is_encoder = _is_encoder(stored)
    if not (names := stored.get("architectures")):
        return EMBED if is_encoder else GENERATE
    name = names if isinstance(names, str) else names[0]
    heads = _ENCODER_HEADS if is_encoder else _DECODER_HEADS
    if head := re.search(r"For([A-Z]\w*)$", name):
        task = heads.get(head[1])
    elif name.endswith("Model") and not name.endswith("HeadModel"):
        task = EMBED
    else:
        task = None if is_encoder else GENERATE
    if task is None:
        known = ", ".join(f"...For{head}" for head in heads)
        raise ValueError(f"the head of the architecture {name} is not supported, only {known} and a bare ...Model")
    return task


def _embedder(folder: ModelFolder) -> PoolingConfig:
    stored = folder.config
    modules = read_modules(folder)
    if not modules.modes:
        modules = Modules(("cls",) if _is_encoder(stored) else ("lasttoken",), normalize=True)
    pooler = PoolerConfig(_chosen_modes(folder, modules.modes), modules.dense)
    size = len(pooler.modes) * stored.size("hidden_size")
    for dense in pooler.dense:
        if dense.inputs != size:
            raise ValueError(f"{folder.path / str(dense.folder)} has in_features of {dense.inputs}, but gets {size}")
        size = dense.outputs
    allowed = stored.get("matryoshka_dimensions") or (() if stored.get("is_matryoshka") is False else None)
    return PoolingConfig(
        EMBED,
        pooler,
        size,
        "normalize",
        use_activation=modules.normalize,
        allowed_dimensions=None if allowed is None else (*map(int, allowed), size),
        include_prompt=modules.include_prompt,
    )


def _classifier(folder: ModelFolder) -> PoolingConfig:
    stored = folder.config
    hidden = stored.size("hidden_size")
    labels = {int(number): str(label) for number, label in stored.section("id2label").items()}
    count = len(labels) or stored.size("num_labels", default=2)
    modules = read_modules(folder)
    modes = _chosen_modes(folder, ("cls",) if _is_encoder(stored) else ("lasttoken",))
    if _is_encoder(stored):
        first, last = _ENCODER_CLASSIFIERS[stored["model_type"]]
        dense = DenseConfig(first, hidden, hidden, activation="tanh"), DenseConfig(last, hidden, count)
        pooler = PoolerConfig(modes, dense)
    else:
        tokens, subtracts = _label_tokens(stored, modules)
        count = 1 if subtracts else len(tokens) or count
        pooler = PoolerConfig(modes, (DenseConfig("score", hidden, count, bias=False),), tokens, subtracts)
    activation = _score_activation(folder, count)
    usual = _usual_activation(count)
    return PoolingConfig(CLASSIFY, pooler, count, activation or usual, use_activation=bool(activation), labels=labels)


def _label_tokens(stored: StoredConfig, modules: Modules) -> tuple[tuple[str | int, ...], bool]:
    """The tokens whose logits are the classes', and whether the score is the difference of two."""
    if (tokens := stored.get("classifier_from_token")) is None:
        return modules.label_token_ids, len(modules.label_token_ids) == 2
    if not (isinstance(tokens, list | tuple) and tokens and all(isinstance(token, str) for token in tokens)):
        raise ValueError('classifier_from_token must be a list of tokens, such as ["no", "yes"]')
    stored.require("method", "from_2_way_softmax", "no_post_processing")
    subtracts = stored.get("method") != "no_post_processing"
    if subtracts and len(tokens) != 2:
        raise ValueError('classifier_from_token must have two tokens, unless method is "no_post_processing"')
    return tuple(tokens), subtracts


def _score_activation(folder: ModelFolder, labels: int) -> str | None:
    stored = folder.config
    with reading(folder, "config_sentence_transformers.json") as own:
        function = own.get("activation_fn")
    function = function or stored.section("sentence_transformers").get("activation_fn")
    if function := function or stored.get("sbert_ce_default_activation_function"):
        if (name := function.rpartition(".")[2]) not in _SCORE_ACTIVATIONS:
            raise ValueError(f"activation_fn {function!r} is not supported, only {', '.join(_SCORE_ACTIVATIONS)}")
        return _SCORE_ACTIVATIONS[name]
    return _BY_PROBLEM_TYPE.get(stored.get("problem_type"), _usual_activation(labels))


def _usual_activation(labels: int) -> str:
    return "sigmoid" if labels == 1 else "softmax"


def _chosen_modes(folder: ModelFolder, own: tuple[str, ...]) -> tuple[str, ...]:
    chosen = folder.pooling_choices.get("pooling_type")
    return (POOLING_TYPES[chosen],) if chosen else own


def _with_choices(config: PoolingConfig, choices: StoredConfig) -> PoolingConfig:
    if (dimensions := choices.get("dimensions")) and (config.task != EMBED or dimensions > config.size):
        raise ValueError(f"dimensions in pooler_config is {dimensions}, which this model's output cannot be cut to")
    return replace(config, use_activation=choices.get("use_activation", config.use_activation), dimensions=dimensions)
