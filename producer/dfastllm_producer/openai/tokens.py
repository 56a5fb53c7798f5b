"""What an answer says of its tokens: their counts, and their log-probabilities."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from dfastllm.api.outputs import CompletionOutput, RequestOutput, TokenLogprob
from dfastllm_producer.openai.schemas import TEXT_URL


class PromptTokens(NamedTuple):
    """A prompt's length, and how much of that came from the prefix cache."""

    total: int
    cached: int = 0

    @classmethod
    def of(cls, output: RequestOutput) -> "PromptTokens":
        """Count a request's."""
        return cls(len(output.prompt_token_ids), output.metrics.cached_tokens)


def response_usage(prompt: PromptTokens, choice: CompletionOutput) -> dict[str, Any]:
    """Return the token counts of a response or a decision."""
    return {
        "input_tokens": prompt.total,
        "input_tokens_details": {"cached_tokens": prompt.cached, "cache_write_tokens": 0},
        "output_tokens": len(choice.token_ids),
        "output_tokens_details": {"reasoning_tokens": choice.num_reasoning_tokens or 0},
        "total_tokens": prompt.total + len(choice.token_ids),
    }


class Usage(dict[str, Any]):
    """A completion's token counts, as its body has them."""

    def __init__(self) -> None:
        super().__init__(prompt_tokens=0, completion_tokens=0, total_tokens=0)
        self["prompt_tokens_details"] = {"cached_tokens": 0}

    def add_prompt(self, prompt: PromptTokens) -> None:
        """Count a prompt."""
        self["prompt_tokens"] += prompt.total
        self["prompt_tokens_details"]["cached_tokens"] += prompt.cached
        self["total_tokens"] += prompt.total

    def add_completion(self, num_tokens: int) -> None:
        """Count a choice."""
        self["completion_tokens"] += num_tokens
        self["total_tokens"] += num_tokens


def logprobs_body(url: str, entries: Sequence[TokenLogprob] | None) -> dict[str, Any] | None:
    """Return log-probabilities in the shape that the route uses."""
    if entries is None:
        return None
    if url != TEXT_URL:
        return {"content": token_entries(entries), "refusal": None}
    return {
        "tokens": [entry.token for entry in entries],
        "token_logprobs": [None if math.isnan(e.logprob) else e.logprob for e in entries],
        "top_logprobs": [None if math.isnan(e.logprob) else _by_text(e.top) for e in entries],
        "steps": [entry.step for entry in entries],
    }


def token_entries(entries: Sequence[TokenLogprob]) -> list[dict[str, Any]]:
    """Return them as a chat or a response lists them."""
    return [
        _token(entry) | {"top_logprobs": list(map(_token, entry.top)), "step": entry.step}
        for entry in entries
    ]


def _token(entry: TokenLogprob) -> dict[str, Any]:
    return {"token": entry.token, "logprob": entry.logprob, "bytes": entry.token_bytes}


def _by_text(top: Sequence[TokenLogprob]) -> dict[str, float]:
    """Of two tokens with one text, keep the likelier: callers take the largest for the best."""
    found: dict[str, float] = {}
    for entry in top:
        found.setdefault(entry.token, entry.logprob)
    return found
