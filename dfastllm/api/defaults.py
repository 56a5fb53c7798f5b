"""What a caller may leave unset, for a job, the model or the worker to decide."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from dfastllm.api.params import SamplingParams, is_form

JOB_DEFAULTS = {"max_tokens": 128, "temperature": 0}
MODEL_FIELDS = ("temperature", "top_p", "top_k", "min_p")
# What these mean where a stored request or job has no value for them. That can never change.
STORED_DEFAULTS = {"max_tokens": 16, "temperature": 1.0, "top_p": 1.0, "top_k": -1, "min_p": 0.0}

_RESERVED_TOKENS = 512
# Typical sizes in JSON. A logprob is a token with its number, whether chosen or an alternative.
_TOKEN_BYTES, _LOGPROB_BYTES = 8, 64


class OpenLength(NamedTuple):
    """Marks a chat whose caller set no `max_tokens`. None of its limits ever refuses it.

    Attributes:
        max_tokens: The operator's limit for such chats.
        max_bytes: The most that its answer may take.
        seconds: How long after its submit it must end.
    """

    max_tokens: int | None = None
    max_bytes: int | None = None
    seconds: float | None = None

    def most_tokens(self, params: SamplingParams, context: int, *, reserves_room: bool) -> int:
        """Return the `max_tokens` that it gets on some model."""
        tokens = self.max_tokens or (_RESERVED_TOKENS if reserves_room else context)
        if params.steps and not self.max_tokens:  # they are spread over all the room that it has
            tokens = max(params.steps, params.max_tokens)
        if self.max_bytes:
            tokens = min(tokens, self.max_bytes // (params.n * token_bytes(params)))
        return max(1, min(tokens, context))


def token_bytes(params: SamplingParams) -> int:
    """Return about how much one token adds to an answer in JSON."""
    return _TOKEN_BYTES + (0 if params.logprobs is None else 1 + params.logprobs) * _LOGPROB_BYTES


def with_defaults(params: SamplingParams, defaults: Mapping[str, Any]) -> SamplingParams:
    """Return parameters with valid values for those that were not given."""
    unset = {name: defaults[name] for name in defaults.keys() - params.model_fields_set}
    return params.model_copy(update=unset) if unset else params


def with_model_defaults(params: SamplingParams, defaults: Mapping[str, Any]) -> SamplingParams:
    """Apply a checkpoint's own temperature and filters, where a request sets none."""
    if is_form(params):  # a filter would distort the draws from the labels' probabilities
        return with_defaults(params, {"temperature": 0})
    if not params.temperature:
        return params
    greedy = {"temperature": 0, "top_k": 1} if params.n > 1 else {}  # every choice would be alike
    return with_defaults(params, {n: v for n, v in defaults.items() if greedy.get(n) != v})


def labels_as_regex(params: SamplingParams) -> SamplingParams:
    """Return parameters whose labels, if they have any, are a pattern of the same texts.

    They draw as the labels did, and not with the checkpoint's own sampling.
    """
    if not params.one_of:
        return params
    escaped = (re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", label) for label in params.one_of)
    sampling = {name: getattr(params, name) for name in MODEL_FIELDS}
    return params.replace(one_of=None, regex="|".join(escaped), **sampling)
