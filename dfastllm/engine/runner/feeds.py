"""What each choice would feed to the next pass, and which of them fit."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dfastllm.engine.decoding.choice import Choice
from dfastllm.engine.decoding.query import Query
from dfastllm.engine.kernels.segments import Segment
from dfastllm.engine.kv.cache import SequenceCache
from dfastllm.engine.kv.policy import CachePolicy


class Turn(NamedTuple):
    """A choice that wants a pass."""

    choice: Choice
    query: Query
    priority: int = 0


class Plan(NamedTuple):
    """A turn in positions: its block, the output rows to read, what to feed and what that sees."""

    block: range
    rows: list[int]
    fed: range
    visible: int

    @classmethod
    def of(cls, turn: Turn, window: CachePolicy) -> "Plan":
        """Ask a window what a turn needs."""
        task, block = turn.choice.task, turn.choice.block
        start = len(task.canvas.prompt_ids)
        block = range(start + block.start, start + block.stop)
        first_row = start - task.model.family.shift
        rows = [first_row + offset for offset in turn.query.offsets]
        return cls(block, rows, *window.plan(block, range(rows[0], rows[-1] + 1)))


@dataclass(eq=False, slots=True)
class Feed:
    """One sequence in a pass.

    Attributes:
        turn: Whose it is.
        cache: Its keys and values.
        plan: It has no rows if this pass only computes a piece of a long prompt.
        riders: Other choices of the request, whose first pass is this very one.
        drafts: Guesses at its next states, in order.
    """

    turn: Turn
    cache: SequenceCache
    plan: Plan
    riders: list[Turn] = field(default_factory=list)
    drafts: list["Feed"] = field(default_factory=list)

    @property
    def readers(self) -> list[Turn]:
        """The turns that it answers."""
        return [self.turn, *self.riders] if self.plan.rows else []

    def segment(self) -> Segment:
        """Return it as attention sees it."""
        grid = self.turn.choice.task.canvas.grid
        return Segment(self.plan.fed, self.plan.visible, grid, self.cache.extent)

    def cut(self, room: int) -> None:
        """Feed only as much of the prompt as fits, if the cache lets the rest follow later."""
        block, rows, fed, _ = self.plan
        if piece := self.cache.window.leading_piece(fed, room, min(block.start, rows[0])):
            self.plan = Plan(block, [], piece, piece.stop)


def fill_pass(feeds: Sequence[Feed], max_tokens: int) -> list[Feed]:
    """Choose the feeds of one pass. The others wait, and rank higher each time they do.

    Small feeds come first, so a live stream keeps its pace while long prompts and cache rebuilds
    take turns in the room that is left. A full-attention sequence cannot be cut, so one may
    exceed the limit, in a pass that is at most half full.
    """
    chosen, room = [], max_tokens
    for feed in sorted(feeds, key=_cost_of_going_first):
        if len(feed.plan.fed) > room > 0:
            feed.cut(room)
        if len(feed.plan.fed) <= room or 2 * room >= max_tokens:
            chosen.append(feed)
            room -= len(feed.plan.fed)
            feed.cache.passes_missed = 0
        else:
            feed.cache.passes_missed += 1
    return chosen


def _cost_of_going_first(feed: Feed) -> float:
    return (len(feed.plan.fed) << feed.turn.priority) / (1 + feed.cache.passes_missed)
