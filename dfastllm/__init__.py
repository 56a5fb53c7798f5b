"""Batch inference for diffusion language models."""

from typing import TYPE_CHECKING, Any

from dfastllm.chunks import StreamChunk
from dfastllm.errors import (
    BrokerError,
    DFastLLMError,
    GenerationError,
    ModelLoadError,
    ModelNotFoundError,
    NotFoundError,
    QueueFullError,
    TimeoutError,
    ValidationError,
)
from dfastllm.outputs import CompletionOutput, RequestMetrics, RequestOutput, TokenLogprob
from dfastllm.params import SamplingParams
from dfastllm.settings import DFastLLMConfig
from dfastllm.states import EngineState, RequestState

if TYPE_CHECKING:
    from dfastllm.engine.engine import DFastLLMEngine

__all__ = [
    "BrokerError",
    "CompletionOutput",
    "DFastLLMConfig",
    "DFastLLMEngine",
    "DFastLLMError",
    "EngineState",
    "GenerationError",
    "ModelLoadError",
    "ModelNotFoundError",
    "NotFoundError",
    "QueueFullError",
    "RequestMetrics",
    "RequestOutput",
    "RequestState",
    "SamplingParams",
    "StreamChunk",
    "TimeoutError",
    "TokenLogprob",
    "ValidationError",
]


def __getattr__(name: str) -> Any:
    if name != "DFastLLMEngine":
        raise AttributeError(f"module 'dfastllm' has no attribute {name!r}")
    from dfastllm.extras import require_extra

    require_extra("worker")
    from dfastllm.engine.engine import DFastLLMEngine

    return DFastLLMEngine
