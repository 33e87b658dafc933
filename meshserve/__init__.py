"""Language-model serving in JAX on GPU meshes.

These names are the public API. They are imported on first use, so that a client never loads JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from meshserve.serving.api.grpc.client import Client
    from meshserve.serving.protocol.structured_outputs import GuidedDecodingParams, StructuredOutputsParams
    from meshserve.serving.frontend.inputs.adapters import LoRARequest
    from meshserve.serving.api.llm import LLM
    from meshserve.serving.protocol.engine_messages import EngineError
    from meshserve.serving.protocol.outputs import CompletionOutput, Logprob, RequestOutput
    from meshserve.serving.protocol.pooling import PoolingParams, PoolingRequestOutput
    from meshserve.serving.protocol.sampling_params import SamplingParams

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "Client",
    "CompletionOutput",
    "EngineError",
    "GuidedDecodingParams",
    "LoRARequest",
    "Logprob",
    "PoolingParams",
    "PoolingRequestOutput",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
]

_MODULES = {
    "LLM": "meshserve.serving.api.llm",
    "Client": "meshserve.serving.api.grpc.client",
    "CompletionOutput": "meshserve.serving.protocol.outputs",
    "EngineError": "meshserve.serving.protocol.engine_messages",
    "GuidedDecodingParams": "meshserve.serving.protocol.structured_outputs",
    "LoRARequest": "meshserve.serving.frontend.inputs.adapters",
    "Logprob": "meshserve.serving.protocol.outputs",
    "PoolingParams": "meshserve.serving.protocol.pooling",
    "PoolingRequestOutput": "meshserve.serving.protocol.pooling",
    "RequestOutput": "meshserve.serving.protocol.outputs",
    "SamplingParams": "meshserve.serving.protocol.sampling_params",
    "StructuredOutputsParams": "meshserve.serving.protocol.structured_outputs",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'meshserve' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
