"""The module paths that scripts import vLLM's names from, such as `meshserve.lora.request`. Each name loads on use."""

import importlib
import sys
import types
from typing import Any

_HELPERS = "meshserve.serving.api.python.script_helpers"
_ENGINE_ARGS = "meshserve.serving.cli.engine_args"
# For each path, its names. A bare one is one of the public names, and any other has its module before a colon.
PATHS = {
    "beam_search": ["BeamSearchOutput", "meshserve.serving.api.python.beam_search:BeamSearchSequence"],
    "config": ["builtins:dict as KVTransferConfig", "builtins:dict as PoolerConfig"],
    "engine.arg_utils": ["AsyncEngineArgs", "EngineArgs"],
    "engine.async_llm_engine": ["AsyncLLMEngine"],
    "engine.llm_engine": ["LLMEngine"],
    "entrypoints.chat_utils": [f"{_HELPERS}:resolve_chat_template as resolve_hf_chat_template"],
    "entrypoints.llm": ["LLM"],
    "inputs": ["TextPrompt", "TokensPrompt", "meshserve.serving.protocol.prompts:PromptType"],
    "logprobs": ["Logprob"],
    "lora.request": ["LoRARequest"],
    "outputs": [
        *("CompletionOutput", "PoolingRequestOutput", "RequestOutput"),
        *(f"PoolingRequestOutput as {kind}RequestOutput" for kind in ("Classification", "Embedding", "Scoring")),
    ],
    "pooling_params": ["PoolingParams"],
    "renderers.hf": [f"{_HELPERS}:resolve_chat_template"],
    "sampling_params": [
        *("BeamSearchParams", "GuidedDecodingParams", "RequestOutputKind", "SamplingParams", "StructuredOutputsParams")
    ],
    "tokenizers": [f"{_HELPERS}:get_tokenizer"],
    "transformers_utils.tokenizer": [f"{_HELPERS}:get_tokenizer"],
    "utils": [f"{_ENGINE_ARGS}:FlexibleArgumentParser", f"{_HELPERS}:random_uuid"],
    "utils.argparse_utils": [f"{_ENGINE_ARGS}:FlexibleArgumentParser"],
    "v1.engine.async_llm": ["AsyncLLM"],
    "v1.engine.llm_engine": ["LLMEngine"],
    "v1.metrics.reader": [
        f"meshserve.serving.protocol.metrics:{kind}" for kind in ("Counter", "Gauge", "Histogram", "Metric", "Vector")
    ],
}


class _LazyModule(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        for entry in PATHS.get(self.__name__.removeprefix("meshserve."), ()):
            module, _, spelt = entry.rpartition(":")
            if spelt.split()[-1] == name:
                return getattr(importlib.import_module(module or "meshserve"), spelt.split()[0])
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")


def register() -> None:
    for path in PATHS:
        parent = sys.modules["meshserve"]
        for part in path.split("."):
            module = sys.modules.setdefault(name := f"{parent.__name__}.{part}", _LazyModule(name))
            module.__path__ = []
            setattr(parent, part, module)
            parent = module
