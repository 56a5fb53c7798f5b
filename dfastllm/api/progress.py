"""The log of a running request, from which another worker can carry it on."""

from typing import NamedTuple

CHECKED = 2**30


class Commit(NamedTuple):
    """A token written at `offset` in the answer. `top` holds (token id, logprob) pairs.

    A form's log also has commits at negative offsets: `-1 - n` adds to the blank number n. One at
    `CHECKED + n` is of the check whether that blank was cut. Release 0.2 skips it.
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
