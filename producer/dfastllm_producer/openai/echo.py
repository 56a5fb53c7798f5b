"""`echo`: a text completion's prompt, in front of each of its choices."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dfastllm.api.forms import spaced, wants_space_after
from dfastllm.api.outputs import CompletionOutput, TokenLogprob
from dfastllm.api.prompts import CleanPrompt


@dataclass(frozen=True, slots=True)
class Echo:
    """The prompts that an answer repeats.

    Attributes:
        prompts: As they were given.
        first_request: The number of the request that reads the first of them, if a worker must.
        wants_logprobs: Whether each of their tokens is listed.
        adds_space: See the function of that name.
    """

    prompts: list[CleanPrompt]
    first_request: int | None
    wants_logprobs: bool
    adds_space: bool


def adds_space(fields: Mapping[str, Any]) -> bool:
    """Return whether the engine may add a space behind the prompt, which a choice's text lacks."""
    return fields.get("one_of") is not None or fields.get("form") is not None


def echo_of(text: str, entries: Sequence[TokenLogprob] | None = None) -> CompletionOutput:
    """Return a prompt as a choice that generated nothing. Its first token has no probability."""
    logprobs = [replace(entries[0], logprob=math.nan), *entries[1:]] if entries else None
    return CompletionOutput(0, text, [], 0.0, logprobs, "length")


def with_prompt(
    prompt: CompletionOutput, choice: CompletionOutput, *, adds_space: bool
) -> CompletionOutput:
    """Return a choice with its prompt in front."""
    logprobs = prompt.logprobs + (choice.logprobs or []) if prompt.logprobs else choice.logprobs
    text = spaced(choice.text, adds_space and wants_space_after(prompt.text))
    return replace(choice, text=prompt.text + text, logprobs=logprobs)
