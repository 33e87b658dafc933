"""The engine's arguments, shared by `LLM` and the command line."""

import difflib
import logging
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from meshserve.helpers import cdiv
from meshserve.model.checkpoints.folder import ModelFolder
from meshserve.model.checkpoints.readers import DEFAULT_TIMEOUT
from meshserve.serving.config import environment
from meshserve.serving.config.kv_transfer import KVTransfer
from meshserve.serving.config.options import check_options, option
from meshserve.serving.config.parsers import REASONING_PARSERS, TOOL_CALL_PARSERS
from meshserve.serving.config.pooling import TASKS, pooling_choices
from meshserve.serving.config.speculation import SpeculativeConfig
from meshserve.serving.config.vllm_arguments import IGNORED, SERVER_ONLY, UNSUPPORTED, refused
from meshserve.serving.util import checks
from meshserve.serving.util.console import set_log_level
from meshserve.sharding.layout import Layout

logger = logging.getLogger(__name__)

_MOST_IMAGES = 100
_IMAGE_SETTINGS = (
    *("size", "max_image_size", "do_image_splitting", "num_crops", "do_pad", "resample"),
    *("min_pixels", "max_pixels", "max_soft_tokens"),
    *("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std"),
)
_OTHER_LOADERS = "hf", "fastsafetensors", "instanttensor", "mistral", "npcache", "runai_streamer"
_OTHER_BLOCK_SIZES = 1, 8, 128, 256, 512, 1024
_SPECULATION_KEYS = {"spec_method": "method", "spec_model": "model", "spec_tokens": "num_speculative_tokens"}
# Arguments that are no fields of the config.
SHORTHANDS = "hf_token", "log_level", *_SPECULATION_KEYS
_ROPE_KEYS = "rope_scaling", "rope_parameters", "rope_theta", "max_position_embeddings"
_DTYPES = {name: name for name in ("auto", "float32", "bfloat16", "float16")} | {"float": "float32", "half": "float16"}


@dataclass(kw_only=True)
class EngineConfig:
    """Everything that an engine is started with, like vLLM's `EngineArgs`. It is checked as it is made."""

    model: str
    tokenizer: str | None = option(None, "hub name or folder of the tokenizer (default: the model's)")
    tokenizer_revision: str | None = option(None, "branch, tag or commit of the tokenizer (default: the model's)")
    chat_template: str | None = option(None, "a chat template, or its file (default: the tokenizer's)")
    skip_tokenizer_init: bool = option(False, "load no tokenizer: token ids in, token ids out")
    revision: str | None = option(None, "branch, tag or commit of a hub model")
    download_dir: str | None = option(None, "where hub files are kept (default: Hugging Face's cache)")
    hf_overrides: dict | None = option(None, "changes to config.json, as a JSON object")
    rope_scaling: dict | None = option(None, "short for the same key in hf_overrides")
    runner: str = option(
        "auto", "pooling embeds or classifies; auto goes by the model's files", choices=("auto", "generate", "pooling")
    )
    convert: str = option("auto", "what a pooling model is to do", choices=("auto", "none", "embed", "classify"))
    task: str = option("auto", "the older spelling of runner and convert", choices=tuple(TASKS))
    pooler_config: dict | None = option(None, "pooling_type, use_activation and dimensions, as a JSON object")
    override_pooler_config: dict | None = option(None, "the older spelling of pooler_config")
    load_format: str = option(
        "auto",
        "auto takes what the model has; dummy makes random weights",
        choices=("auto", "orbax", "safetensors", "pt", "dummy"),
    )
    load_timeout: float = option(DEFAULT_TIMEOUT, "seconds without data after which a load fails")
    dtype: str = option("auto", "auto is float32 on a CPU and 16 bits on a GPU", choices=tuple(_DTYPES))
    quantization: str | None = option(
        None,
        "fp8 quantizes 16-bit weights as they load; a quantized checkpoint needs no setting",
        choices=(
            *("fp8", "fbgemm_fp8", "compressed-tensors", "awq", "awq_marlin", "gptq", "gptq_marlin"),
            *("mxfp4", "modelopt", "modelopt_fp4"),
        ),
    )
    tensor_parallel_size: int = option(1, "devices to split the model over; any count works", least=1)
    enable_expert_parallel: bool = option(False, "give each of those devices whole experts, not a slice of every one")
    pipeline_parallel_size: int = option(1, "stages to cut the layers into, each on devices of its own", least=1)
    pipeline_layers: tuple[int, ...] = option((), "the layers in each stage (default: as even as can be)")
    data_parallel_size: int = option(1, "replicas of the model, behind one front end", least=1)
    nnodes: int = option(1, "hosts that the devices are on, in equal shares", least=1)
    node_rank: int = option(0, "this host's number; 0 serves", least=0)
    master_addr: str = option("127.0.0.1", "the address of host 0, as the others reach it")
    master_port: int = option(29501, "its port for them", least=1)
    distributed_executor_backend: str = option(
        "mp", "ray starts the hosts' processes on a running Ray cluster", choices=("mp", "uni", "ray")
    )
    startup_timeout: float | None = option(
        None, "seconds to wait for a host, or for any progress in starting (default: 600, or twice load_timeout)"
    )
    step_timeout: float | None = option(None, "seconds that a step may take (default: 60 on a GPU, 600 on a CPU)")
    max_model_len: int | None = option(None, "most tokens in a prompt and its output (default: the model's)", least=2)
    max_num_seqs: int | None = option(
        None, "most sequences in a step (default: 128 to 512 on a GPU, by its memory; 64 on a CPU)", least=1
    )
    max_num_batched_tokens: int | None = option(
        None, "most tokens in a step (default: 2048 on a GPU, 512 on a CPU)", least=1
    )
    gpu_memory_utilization: float = option(0.9, "share of each GPU's memory for weights, cache and working memory")
    kv_cache_memory_bytes: int | None = option(
        None, "size of the KV cache on each device (default: what is left on a GPU, 2 GiB in all on a CPU)", least=1
    )
    kv_cache_dtype: str = option(
        "auto", "auto is the model's type; fp8 holds twice the tokens of 16 bits", choices=("auto", "fp8", "fp8_e4m3")
    )
    num_gpu_blocks_override: int | None = option(None, "exact number of KV cache pages", least=1)
    block_size: int = option(16, "tokens in a KV cache page", choices=(16, 32, 64), least=1)
    enable_prefix_caching: bool = option(True, "reuse the cache of prompts that start alike")
    kv_offloading_size: float | None = option(None, "GiB of host memory, for each replica, that evicted KV pages go to")
    kv_transfer_config: dict | None = option(None, "this replica's role in prefill or decode, as a JSON object")
    scheduling_policy: str = option(
        "fcfs", "priority serves requests with a lower priority first", choices=("fcfs", "priority")
    )
    enable_sleep_mode: bool = option(
        False, "lets sleep give the devices back, by running the engine in its own process"
    )
    speculative_config: dict | None = option(None, "speculative decoding, as a JSON object")
    enable_lora: bool = option(False, "serve LoRA adapters beside the model")
    max_loras: int = option(1, "most adapters in a step; every step pays for all", least=1)
    max_lora_rank: int = option(16, "highest rank of an adapter", least=1)
    max_cpu_loras: int | None = option(None, "adapters kept in host memory (default: 16, or max_loras)", least=1)
    attention_backend: str = option(
        "auto",
        "auto takes the Pallas kernels on a GPU and the native ones on a CPU, if they pass their check",
        choices=("auto", "pallas", "native", "xla"),
    )
    matmul_backend: str = option("auto", "the same for matmuls on a CPU", choices=("auto", "native", "xla"))
    fp8_backend: str = option("auto", "the same for matmuls with FP8 weights", choices=("auto", "pallas", "xla"))
    four_bit_backend: str = option(
        "auto", "the same for matmuls with 4-bit weights", choices=("auto", "pallas", "native", "xla")
    )
    expert_backend: str = option("auto", "the same for a mixture's experts", choices=("auto", "pallas", "xla"))
    limit_mm_per_prompt: dict | None = option(None, f'most images in a prompt (default: {{"image": {_MOST_IMAGES}}})')
    language_model_only: bool = option(False, "load no image encoder, and take no images")
    mm_processor_kwargs: dict | None = option(None, "changes to how images are prepared, as a JSON object")
    allowed_media_domains: tuple[str, ...] = option(
        (), "the only hosts that images are fetched from, private ones included; * is any public host (default: *)"
    )
    max_logprobs: int = option(20, "most logprobs that a request may ask for at each position", least=0)
    generation_config: str = option("auto", "vllm ignores the defaults in generation_config.json; a folder has another")
    override_generation_config: dict | None = option(None, "sampling defaults, as a JSON object")
    reasoning_parser: str | None = option(
        None, "how the model writes its reasoning (default: by its chat template)", choices=REASONING_PARSERS
    )
    tool_call_parser: str = option(
        "auto", "how the model writes tool calls; auto goes by its chat template", choices=("auto", *TOOL_CALL_PARSERS)
    )
    structured_outputs_config: dict | None = option(
        None, "reasoning_parser and disable_any_whitespace, as a JSON object"
    )
    seed: int | None = option(0, "seeds the requests that bring no seed of their own", least=0)

    def __post_init__(self) -> None:
        self.dtype = _dtype_name(self.dtype)
        self._read_vllm_values()
        check_options(self)
        if not isinstance(self.model, str) or not self.model:
            raise ValueError("model must be a hub name or the path of a folder")
        checks.number("gpu_memory_utilization", self.gpu_memory_utilization, 0, 1, above_low=True)
        checks.number("load_timeout", self.load_timeout, 0, math.inf, above_low=True)
        for name in ("startup_timeout", "step_timeout"):
            if getattr(self, name) is not None:
                checks.number(name, getattr(self, name), 0, math.inf, above_low=True)
        counts = checks.items("pipeline_layers", self.pipeline_layers)
        self.pipeline_layers = tuple(checks.integer("each of pipeline_layers", count, 1) for count in counts)
        checks.integer("node_rank", self.node_rank, 0, self.layout.hosts - 1)
        checks.integer("master_port", self.master_port, 1, 65535)
        for name in self.mm_processor_kwargs or ():
            checks.one_of("a key of mm_processor_kwargs", name, _IMAGE_SETTINGS)
        checks.integer("the limit on images in limit_mm_per_prompt", self.max_images, 0)
        self.allowed_media_domains = tuple(checks.items("allowed_media_domains", self.allowed_media_domains))
        if not all(isinstance(host, str) for host in self.allowed_media_domains):
            raise ValueError("allowed_media_domains must be a list of host names")
        _ = self.pooling_choices, self.max_new_tokens
        if self.generation_config not in ("auto", "vllm") and not os.path.isdir(
            os.path.expanduser(self.generation_config)
        ):
            raise ValueError(
                f"generation_config must be one of auto, vllm and a folder, not {self.generation_config!r}"
            )
        checks.number("kv_offloading_size", self.kv_offloading_size or 0, 0, 1 << 20)
        if self.copies_pages and (self.pipeline_parallel_size > 1 or not self.enable_prefix_caching):
            raise ValueError("kv_offloading_size and kv_transfer_config need prefix caching, and one pipeline stage")
        if self.speculation and self.pipeline_parallel_size > 1:
            raise ValueError("speculative_config does not work with pipeline_parallel_size above 1")

    def _read_vllm_values(self) -> None:
        """Replaces the values that only vLLM has with those that give the same answers here."""
        if isinstance(self.structured_outputs_config, dict):
            self.reasoning_parser = self.reasoning_parser or self.structured_outputs_config.get("reasoning_parser")
        self.reasoning_parser = self.reasoning_parser or None
        if self.quantization == "None":
            self.quantization = None
        if self.quantization == "int4":
            raise ValueError("int4 is not made while loading; run `meshserve convert --quantize int4` first")
        if re.search("flash|attn|attention|mla|xformers|triton|sdpa", str(self.attention_backend).lower()):
            self.attention_backend = "auto"
        if str(self.load_format).lower() in _OTHER_LOADERS:
            self.load_format = "auto"
        if self.max_model_len in (-1, "auto"):
            self.max_model_len = None
        if self.kv_cache_dtype in ("bfloat16", "float16"):
            logger.warning("The KV cache is kept in the model's dtype, whether or not that is %s.", self.kv_cache_dtype)
            self.kv_cache_dtype = "auto"
        if self.block_size in _OTHER_BLOCK_SIZES:
            nearest = min(max(self.block_size, 16), 64)
            logger.warning(
                "Using pages of %d tokens, the nearest size to a block_size of %d.", nearest, self.block_size
            )
            if isinstance(self.num_gpu_blocks_override, int):
                self.num_gpu_blocks_override = cdiv(self.num_gpu_blocks_override * self.block_size, nearest)
            self.block_size = nearest

    @property
    def max_new_tokens(self) -> int | None:
        """As in vLLM, the user's own is a limit on every request, where the model's is only a default."""
        limit = (self.override_generation_config or {}).get("max_new_tokens")
        return None if limit is None else checks.integer("max_new_tokens in override_generation_config", limit, 1)

    @property
    def disable_any_whitespace(self) -> bool:
        return bool((self.structured_outputs_config or {}).get("disable_any_whitespace"))

    @property
    def speculation(self) -> SpeculativeConfig | None:
        return SpeculativeConfig.read(self.speculative_config) if self.speculative_config else None

    @property
    def kv_transfer(self) -> KVTransfer | None:
        return KVTransfer.read(self.kv_transfer_config) if self.kv_transfer_config else None

    @property
    def copies_pages(self) -> bool:
        """Whether KV pages ever leave the devices."""
        return bool(self.kv_transfer or self.kv_offloading_size)

    @property
    def pooling_choices(self) -> dict[str, Any]:
        return pooling_choices(self.runner, self.convert, self.task, self.pooler_config or self.override_pooler_config)

    @property
    def fp8_cache(self) -> bool:
        return self.kv_cache_dtype != "auto"

    @property
    def host_adapters(self) -> int:
        """How many LoRA adapters are kept in host memory."""
        return max(self.max_cpu_loras or 16, self.max_loras)

    @property
    def layout(self) -> Layout:
        return Layout(self.tensor_parallel_size, self.pipeline_parallel_size, self.data_parallel_size, self.nnodes)

    @property
    def uses_ray(self) -> bool:
        return self.distributed_executor_backend == "ray"

    @property
    def startup_seconds(self) -> float:
        """The start-up timeout. Its default outlasts `load_timeout`, whose error names the stalled file."""
        return self.startup_timeout or max(600, 2 * self.load_timeout)

    @property
    def max_images(self) -> int:
        limit = 0 if self.language_model_only else (self.limit_mm_per_prompt or {}).get("image", _MOST_IMAGES)
        return limit.get("count", _MOST_IMAGES) if isinstance(limit, dict) else limit

    def require_tunable(self) -> None:
        if len(self.layout.ranks) > 1 or self.uses_ray or self.pipeline_parallel_size > 1:
            raise ValueError("tuning takes one host's devices by tensor_parallel_size: no stages, replicas or Ray")
        if self.enable_sleep_mode:
            raise ValueError("tuning needs the model in this process, so leave out enable_sleep_mode")

    def open_folder(self, *, config_only: bool = False) -> ModelFolder:
        """Opens the model's local or hub folder, with the overrides applied to its configs."""
        folder = ModelFolder(self.model, self.revision, self.download_dir, self.load_timeout, config_only=config_only)
        folder.pooling_choices.update(self.pooling_choices)
        folder.language_model_only = not self.max_images
        for changes in filter(None, (self.hf_overrides, self.rope_scaling and {"rope_scaling": self.rope_scaling})):
            folder.config.override(changes)
            if "text_config" in folder.config:
                # Model cards give these at the top, even where the language model's config is nested.
                folder.config.override({"text_config": {key: changes[key] for key in _ROPE_KEYS if key in changes}})
        if self.mm_processor_kwargs:
            folder.processor_config.override(self.mm_processor_kwargs)
        return folder

    def open_draft_folder(self, *, config_only: bool = False) -> ModelFolder | None:
        if not ((draft := self.speculation) and draft.model):
            return None
        with checks.error_context("the draft model"):
            return ModelFolder(
                draft.model, draft.revision, self.download_dir, self.load_timeout, config_only=config_only
            )

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> "EngineConfig":
        """Makes a config from `LLM`'s keyword arguments, which may include vLLM's ignored and unsupported ones."""
        known = [declared.name for declared in fields(cls)]
        arguments = apply_shorthands(arguments)
        for name in arguments.keys() - {*known, *IGNORED, *SERVER_ONLY, *UNSUPPORTED}:
            close = difflib.get_close_matches(name, [*known, *IGNORED], n=1)
            raise TypeError(f"unknown argument {name!r}" + (f"; did you mean {close[0]!r}?" if close else ""))
        if ignored := [
            name for name, value in arguments.items() if name in (*IGNORED, *SERVER_ONLY) and value is not None
        ]:
            logger.warning("Ignoring vLLM arguments that have no effect in meshserve: %s", ", ".join(ignored))
        problems = checks.Problems(
            f"{name}={arguments[name]!r} is not supported; {advice}" for name, advice in refused(arguments).items()
        )
        with problems.noting():
            environment.check()
        with problems.noting():
            config = cls(**{name: value for name, value in arguments.items() if name in known})
        problems.raise_any()
        return config


def apply_shorthands(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments without those of `SHORTHANDS`, which it moves to where they belong."""
    rest = {name: value for name, value in arguments.items() if name not in SHORTHANDS}
    if isinstance(token := arguments.get("hf_token"), str):
        # Kept out of the config, which is logged and is compared between hosts.
        os.environ["HF_TOKEN"] = token
    if level := arguments.get("log_level"):
        set_log_level(level)
    if given := {key: arguments[name] for name, key in _SPECULATION_KEYS.items() if arguments.get(name) is not None}:
        rest["speculative_config"] = {**(arguments.get("speculative_config") or {}), **given}
    return rest


def _dtype_name(dtype: Any) -> str:
    # jnp.float32 and np.float32 have a __name__; NumPy's and torch's dtype objects print theirs.
    name = getattr(dtype, "__name__", str(dtype or "auto")).removeprefix("torch.")
    return _DTYPES.get(name, name)
