"""Asking how likely a text is, and the answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias

import pydantic
from pydantic import BaseModel, ConfigDict, Field

from dfastllm.api.outputs import RequestOutput
from dfastllm.api.validation import check_text, from_pydantic, invalid
from dfastllm.errors import GenerationError

DEFAULT_SAMPLES = 128
Continuation: TypeAlias = str | Sequence[int]

_Text = Annotated[str, Field(min_length=1)]
_TokenIds = Annotated[
    list[Annotated[int, Field(ge=0, lt=2**31)]], Field(min_length=1, fail_fast=True)
]


class ScoreParams(BaseModel):
    """What a request asks for in place of `SamplingParams`, to have one text scored."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", strict=True, use_attribute_docstrings=True
    )

    continuation: _Text | _TokenIds | None = None
    """Text, or token ids."""
    echo: int | None = Field(None, ge=0, le=20)
    """Score the prompt itself instead, and give so many alternatives for each of its tokens."""
    samples: int = Field(DEFAULT_SAMPLES, ge=1, le=4096)
    """Random maskings that a masked model averages. More take longer, and give less noise."""
    seed: int = Field(0, ge=-(2**63), lt=2**64)
    """Decides those maskings."""
    block_length: int | None = Field(None, ge=1, le=2**20)
    """For a block-causal checkpoint that does not record its own."""
    cache_salt: str | None = Field(None, max_length=256)
    """As in `SamplingParams`."""
    continue_final_message: bool = False
    """Likewise."""
    window: int | None = Field(None, ge=0)
    """Score only this part of a continuation that is too long for the context, counting from 0."""

    def __init__(self, /, **fields: Any) -> None:
        try:
            super().__init__(**fields)
            is_sound = (self.continuation is None) != (self.echo is None)
        except pydantic.ValidationError as error:
            if error.errors()[0]["loc"][:1] != ("continuation",):
                raise from_pydantic(error, type(self).model_fields) from None
            is_sound = False
        if not is_sound:
            rule = "must each be text or a list of token ids, and not empty"
            raise invalid("continuations", fields.get("continuation"), rule)
        if isinstance(self.continuation, str):
            check_text("continuations", self.continuation)


def score_params(
    continuations: Any,
    samples: int,
    seed: int | None,
    block_length: int | None,
    cache_salt: str | None = None,
) -> list[ScoreParams]:
    """Return the parameters of one request for each continuation."""
    if isinstance(continuations, str | bytes) or not isinstance(continuations, Sequence):
        raise invalid("continuations", continuations, "must be a list of texts")
    each = (list(one) if isinstance(one, tuple) else one for one in continuations)
    shared = {"samples": samples, "seed": 0 if seed is None else seed, "block_length": block_length}
    return [ScoreParams(continuation=one, cache_salt=cache_salt, **shared) for one in each]


@dataclass(frozen=True, slots=True)
class Score:
    """How likely a continuation is.

    Attributes:
        logprob: Its log-probability. On a masked model, an estimate of a lower bound of that.
        is_greedy: Whether decoding at temperature 0, one token in each pass, would give it.
        num_tokens: Its length.
    """

    logprob: float
    is_greedy: bool
    num_tokens: int


def read_score(output: RequestOutput) -> Score:
    """Read a scoring request's output, in which a token has a `top` only if that was likelier."""
    if output.aborted:
        raise GenerationError("the scoring was aborted", request_id=output.request_id)
    [choice] = output.outputs
    is_greedy = not any(entry.top for entry in choice.logprobs or ())
    return Score(choice.cumulative_logprob, is_greedy, len(choice.token_ids))
