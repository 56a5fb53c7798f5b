"""Batch inference for diffusion language models."""

import importlib
import typing

from dfastllm.api.states import EngineState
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

if typing.TYPE_CHECKING:
    from dfastllm.api.chunks import StreamChunk
    from dfastllm.api.outputs import (
        Answer,
        Blank,
        CompletionOutput,
        RequestMetrics,
        RequestOutput,
        TokenLogprob,
        ToolCall,
    )
    from dfastllm.api.params import SamplingParams
    from dfastllm.api.questions import (
        ChoiceQuestion,
        PredicateQuestion,
        ScoreQuestion,
        SpanQuestion,
    )
    from dfastllm.api.scores import Score
    from dfastllm.engine.core import EngineStats
    from dfastllm.engine.engine import DFastLLMEngine, EngineHealth
    from dfastllm.settings import DFastLLMConfig

# Imported on first use: the engine needs torch, and even pydantic would slow down `--help`.
_MODULE_OF = {
    "Answer": "api.outputs",
    "Blank": "api.outputs",
    "ChoiceQuestion": "api.questions",
    "CompletionOutput": "api.outputs",
    "DFastLLMConfig": "settings",
    "DFastLLMEngine": "engine.engine",
    "EngineHealth": "engine.engine",
    "EngineStats": "engine.core",
    "PredicateQuestion": "api.questions",
    "RequestMetrics": "api.outputs",
    "RequestOutput": "api.outputs",
    "SamplingParams": "api.params",
    "Score": "api.scores",
    "ScoreQuestion": "api.questions",
    "SpanQuestion": "api.questions",
    "StreamChunk": "api.chunks",
    "TokenLogprob": "api.outputs",
    "ToolCall": "api.outputs",
}

__all__ = [
    "Answer",
    "Blank",
    "BrokerError",
    "ChoiceQuestion",
    "CompletionOutput",
    "DFastLLMConfig",
    "DFastLLMEngine",
    "DFastLLMError",
    "EngineHealth",
    "EngineState",
    "EngineStats",
    "GenerationError",
    "ModelLoadError",
    "ModelNotFoundError",
    "NotFoundError",
    "PredicateQuestion",
    "QueueFullError",
    "RequestMetrics",
    "RequestOutput",
    "SamplingParams",
    "Score",
    "ScoreQuestion",
    "SpanQuestion",
    "StreamChunk",
    "TimeoutError",
    "TokenLogprob",
    "ToolCall",
    "ValidationError",
]


def __getattr__(name: str) -> typing.Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'dfastllm' has no attribute {name!r}")
    if _MODULE_OF[name].startswith("engine."):
        from dfastllm.extras import require_extra

        require_extra("worker")
    return getattr(importlib.import_module(f"dfastllm.{_MODULE_OF[name]}"), name)
