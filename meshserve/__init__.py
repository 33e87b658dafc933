"""Language-model serving in JAX on GPU meshes.

These names are the public API. They are imported on first use, so that a client never loads JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

from meshserve import vllm_paths

if TYPE_CHECKING:
    from meshserve.serving.api.grpc.client import Client as Client
    from meshserve.serving.api.python.async_llm import AsyncLLM as AsyncLLM
    from meshserve.serving.api.python.async_llm import AsyncLLMEngine as AsyncLLMEngine
    from meshserve.serving.api.python.beam_search import BeamSearchOutput as BeamSearchOutput
    from meshserve.serving.api.python.beam_search import BeamSearchParams as BeamSearchParams
    from meshserve.serving.api.python.llm import LLM as LLM
    from meshserve.serving.api.python.llm_engine import LLMEngine as LLMEngine
    from meshserve.serving.cli.engine_args import AsyncEngineArgs as AsyncEngineArgs
    from meshserve.serving.cli.engine_args import EngineArgs as EngineArgs
    from meshserve.serving.frontend.inputs.adapters import LoRARequest as LoRARequest
    from meshserve.serving.protocol.engine_messages import EngineError as EngineError
    from meshserve.serving.protocol.events import ToolCall as ToolCall
    from meshserve.serving.protocol.outputs import CompletionOutput as CompletionOutput
    from meshserve.serving.protocol.outputs import Logprob as Logprob
    from meshserve.serving.protocol.outputs import RequestOutput as RequestOutput
    from meshserve.serving.protocol.pooling import PoolingParams as PoolingParams
    from meshserve.serving.protocol.pooling import PoolingRequestOutput as PoolingRequestOutput
    from meshserve.serving.protocol.prompts import TextPrompt as TextPrompt
    from meshserve.serving.protocol.prompts import TokensPrompt as TokensPrompt
    from meshserve.serving.protocol.sampling_params import RequestOutputKind as RequestOutputKind
    from meshserve.serving.protocol.sampling_params import SamplingParams as SamplingParams
    from meshserve.serving.protocol.structured_outputs import GuidedDecodingParams as GuidedDecodingParams
    from meshserve.serving.protocol.structured_outputs import StructuredOutputsParams as StructuredOutputsParams

__version__ = "0.1.0"
_NAMES = {
    "api.grpc.client": ["Client"],
    "api.python.async_llm": ["AsyncLLM", "AsyncLLMEngine"],
    "api.python.beam_search": ["BeamSearchOutput", "BeamSearchParams"],
    "api.python.llm": ["LLM"],
    "api.python.llm_engine": ["LLMEngine"],
    "cli.engine_args": ["AsyncEngineArgs", "EngineArgs"],
    "frontend.inputs.adapters": ["LoRARequest"],
    "protocol.engine_messages": ["EngineError"],
    "protocol.events": ["ToolCall"],
    "protocol.outputs": ["CompletionOutput", "Logprob", "RequestOutput"],
    "protocol.pooling": ["PoolingParams", "PoolingRequestOutput"],
    "protocol.prompts": ["TextPrompt", "TokensPrompt"],
    "protocol.sampling_params": ["RequestOutputKind", "SamplingParams"],
    "protocol.structured_outputs": ["GuidedDecodingParams", "StructuredOutputsParams"],
}
_MODULES = {name: f"meshserve.serving.{module}" for module, names in _NAMES.items() for name in names}
__all__ = sorted(_MODULES)

vllm_paths.register()


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'meshserve' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
