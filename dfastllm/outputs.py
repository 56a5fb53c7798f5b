"""What a finished request returns."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from dfastllm.prompts import CleanPrompt

FinishReason: TypeAlias = Literal["stop", "length", "abort"]


@dataclass(slots=True)
class TokenLogprob:
    """A token's log-probability at the step that committed it.

    Attributes:
        token_id: The token.
        token: Its text. Part of a character is written as a backslash escape.
        logprob: Always finite, and before temperature and penalties.
        top: The likeliest tokens at that position and step, best first.
        token_bytes: Its UTF-8 bytes, from which a character that spans tokens can be rebuilt.
    """

    token_id: int
    token: str
    logprob: float
    top: list["TokenLogprob"]
    token_bytes: list[int]


def token_logprob(
    token_id: int, data: bytes, logprob: float, top: list[TokenLogprob]
) -> TokenLogprob:
    """Return the entry for a token with these bytes."""
    return TokenLogprob(token_id, data.decode(errors="backslashreplace"), logprob, top, list(data))


@dataclass(slots=True)
class CompletionOutput:
    """One of a request's choices.

    Attributes:
        index: Which choice, from 0.
        text: The answer, without its stop string or stop token.
        token_ids: The tokens that make up `text`.
        cumulative_logprob: The sum of those tokens' log-probabilities.
        logprobs: One entry for each token, if the request asked for them.
        finish_reason: Why the choice ended.
    """

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float
    logprobs: list[TokenLogprob] | None
    finish_reason: FinishReason


@dataclass(slots=True)
class RequestMetrics:
    """What a request cost. Times count from its submission.

    Attributes:
        forward_passes: Model passes that it took part in.
        attempts: 1, plus the times a worker lost it.
        queue_seconds: Until it first ran.
        first_chunk_seconds: Until its first token was committed, if one was.
        total_seconds: Until it ended.
    """

    forward_passes: int = 0
    attempts: int = 1
    queue_seconds: float = 0.0
    first_chunk_seconds: float | None = None
    total_seconds: float = 0.0


@dataclass(slots=True)
class RequestOutput:
    """A completed or aborted request.

    Attributes:
        request_id: The request's id.
        model: The model that answered; empty if no worker ever took the request.
        prompt: The prompt as it was submitted.
        prompt_token_ids: The prompt as the model saw it.
        outputs: The choices, in order.
        metrics: Passes, attempts and times.
        finished: Always true; partial answers come as chunks.
    """

    request_id: str
    model: str
    prompt: CleanPrompt
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    metrics: RequestMetrics
    finished: bool = True

    @property
    def aborted(self) -> bool:
        """Whether an abort cut any choice short."""
        return any(choice.finish_reason == "abort" for choice in self.outputs)
