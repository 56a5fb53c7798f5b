"""The log of a running request, from which another worker can carry it on."""

from typing import NamedTuple

CHECKED = 2**30


class Commit(NamedTuple):
    """A token written at `offset` in the answer. `top` holds (token id, logprob) pairs.

    A form logs each decision about its blank number n at the offset `-1 - n`. There a negative
    token id is a marker. -1 ends a label, and -3 records a pass where labels part. -2 has the label
    mass as its logprob, and the labels' numbers and probabilities as `top`. `blanks.py` has two
    more, for free text.

    The check whether that blank was cut is at `CHECKED + n`, which release 0.2 skips. Its token id
    is -1 if the blank is whole, -2 if it was cut, or else a token that was read past it, with the
    probability of an ending as its logprob.

    A score on a masked model logs one commit for each pass: the offset and token of the surest
    prediction, and the sum of the masked tokens' logprobs. `top` holds that token if it is not the
    text's own. Release 0.2 ignores such a log, and starts again.
    """

    offset: int
    token_id: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()


class StepRecord(NamedTuple):
    """What one pass did to one choice.

    Replaying the first k records' commits rebuilds the choice as it was after k passes.
    `new_text` and `token_ids` follow from the commits; they are kept so that a client, which has
    no tokenizer, can give the partial answer of a request that is aborted between workers.

    Labels and typed questions show nothing until they end, so their `choice` is negative. Their
    passes commit no token, and `arrays` has the shape and float32 bytes of what each has read.
    """

    choice: int
    commits: tuple[Commit, ...]
    new_text: str
    token_ids: tuple[int, ...]
    arrays: tuple[tuple[tuple[int, ...], bytes], ...] = ()

    @property
    def num_kept(self) -> int:
        """How much it saves another worker: its tokens, or else one reading."""
        return len(self.commits) or bool(self.arrays)
