"""The KV cache: it admits requests, shares their prefixes, lets them grow, and frees them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from dfastllm.engine.decoding.choice import Choice
from dfastllm.engine.decoding.spec import RequestSpec
from dfastllm.engine.decoding.table import (
    NO_SLOT,
    QUERY_DENOISER,
    Positions,
    SequenceTable,
    layout_of,
    new_sequences,
)
from dfastllm.engine.kv.policy import BlockCausalPolicy, CachePolicy, FullAttentionPolicy
from dfastllm.engine.kv.pool import SlotAllocator
from dfastllm.engine.kv.prefixes import NO_MATCH, PrefixCache, PrefixMatch
from dfastllm.engine.limits import Limits
from dfastllm.engine.models.geometry import blocks_of
from dfastllm.engine.models.model import Model
from dfastllm.engine.ragged import ranges
from dfastllm.engine.request import Request

_FIRST_EXPECTED_TOKENS = 64
_ANSWERS_TO_AVERAGE = 16
_SLOT_FIELDS = ("num_slots", "num_stored", "refreshed_block", "refresh_age")


class KVCache:
    """See the scheduler's `Memory`.

    One rule keeps sharing safe: a position that is about to be fed gets a slot of its own, unless
    it has one. That is how sequences grow, and how forks and drafts part from their source. The
    exception is a prefill, whose slots are shared in advance with the rows that wait for it.

    A full-attention sequence is fed whole, so all its room is reserved. Any other is admitted if
    there is room for it, and for all that run, to reach the length of a typical answer.

    Room is counted in tokens of the budget. These are slots, unless the model has a `Window`.

    Args:
        model: Gives the attention pattern.
        table: Takes a row for each choice that is admitted.
        limits: Give the budget, and the idle prompts. With none, no prefix is reused.
        start: Prepares new rows for their first step.
    """

    def __init__(
        self,
        model: Model,
        table: SequenceTable,
        limits: Limits,
        start: Callable[[np.ndarray], None],
    ) -> None:
        geometry, window, budget = model.family.geometry, model.window, limits.cache_tokens
        self._grows = not geometry.sees_whole_canvas
        self.policy: CachePolicy = (
            BlockCausalPolicy() if self._grows else FullAttentionPolicy(geometry.shift)
        )
        self.allocator = SlotAllocator(budget * (window.ratio if window else 1))
        self.window_slots = window and WindowSlots(window.size, budget, table, self.allocator)
        self.tokens_reused = 0
        self._window, self._budget = window, budget
        self._table = table
        self._start = start
        self._prefixes = PrefixCache(table, self.allocator, limits.idle_prompts)
        self.requests: dict[int, Request] = {}  # by row
        self._slots_reserved = 0  # full attention only
        self._expected_tokens: float = _FIRST_EXPECTED_TOKENS
        self._headroom: int | None = None  # computed when it is asked for
        self._in_windows = 0  # the most that the rows' windows will hold; computed with it

    @property
    def tokens_in_use(self) -> int:
        """The room that running requests hold, with each slot counted once."""
        return min(self._budget, self._budget_for(self._slots_in_use, self._in_windows))

    @property
    def tokens_promised(self) -> int:
        """Those, and the room that is kept for them to grow."""
        return self._budget_for(*self._promised())

    def tokens_needed(self, request: Request) -> int:
        """Return what admitting a request would add to `tokens_promised`."""
        (slots, in_windows), (size, in_window) = self._promised(), self._size(request)
        size -= self.allocator.count_in_use(self._matched(request))
        return self._budget_for(slots + size, in_windows + in_window) - self.tokens_promised

    def tokens_needed_with(self, request: Request, others: Iterable[Request]) -> int:
        """Return what `tokens_promised` would be if only it and some running `others` ran."""
        rows, matched = self.rows_of(others), self._matched(request)
        (size, in_window), (headroom, in_windows) = self._size(request), self._growth_of(rows)
        if not self._grows:
            return size + int(self._table.state["total_length"][rows].sum())
        held = np.unique(np.concatenate([matched, self._slots_of(rows)]))
        return self._budget_for(size + len(held) - len(matched) + headroom, in_window + in_windows)

    def allocate(self, requests: Sequence[Request]) -> None:
        """Put some requests' open choices in the table, with the slots for their next pass."""
        table, each = self._table, [request.open_choices() for request in requests]
        rows = self._add_rows([choice for choices in each for choice in choices])
        state, shared = table.state, list[np.ndarray]()
        priorities, num_stored = state["priority"], state["num_stored"]
        sources, is_fork = state["prefill_source"], state["is_fork"]
        for request, choices in zip(requests, each, strict=True):
            # Noted one by one, since the next request may wait for this one's prefill.
            for choice in choices:
                row = choice.row
                assert row is not None
                if choice is choices[0] or request.parts:
                    match, is_fork[row] = self._enter_prompt(request, choice), False
                else:
                    match, is_fork[row] = self._match_with_first(choices[0], choice)
                priorities[row], self.requests[row] = request.priority, request
                num_stored[row], sources[row] = len(match.slots), match.source
                shared.append(match.slots)
        self._give_slots(rows, shared)

    def free(self, request: Request) -> list[Request]:
        """Take a request out, keeping its tokens. Return those that waited for its prefill."""
        table, orphans = self._table, []
        for choice in request.choices:
            if (row := choice.row) is not None:
                if table.state["is_prefilling"][row]:
                    waiting = np.flatnonzero(table.is_live & (table.state["prefill_source"] == row))
                    orphans += [self.requests[each] for each in waiting.tolist()]
                choice.saved = table.save(rows := np.array([row]))
                self._remove_rows(rows)
        return [orphan for orphan in orphans if orphan is not request]

    def finish(self, rows: np.ndarray) -> None:
        """Take out some choices that have ended."""
        state = self._table.state
        length = float((state["final_end"][rows] - state["answer_start"][rows]).mean())
        weight = 1 - (1 - 1 / _ANSWERS_TO_AVERAGE) ** len(rows)
        self._expected_tokens += (length - self._expected_tokens) * weight
        self._remove_rows(rows)

    def rows_of(self, requests: Iterable[Request]) -> np.ndarray:
        """Return the rows of some requests' open choices."""
        rows = [c.row for request in requests for c in request.choices if c.row is not None]
        return np.array(rows, np.int64)

    def feed_limits(self, rows: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Return how far each row can be fed towards its end, in the window slots that it may use.

        Those are the ones that it was promised, and an equal share of those that nobody was.
        """
        if not self.window_slots or self._promised()[0] <= self._budget:
            return ends
        limits = self.window_slots.starts(rows) + self._window_spans(rows)
        share = max(0, self._budget - self._in_windows) // max(1, int((ends > limits).sum()))
        fitting: np.ndarray = np.minimum(ends, limits + share)
        return fitting

    def reserve(self, fed: Positions) -> bool:
        """Give each position that is about to be fed a slot of its own, if there is room."""
        table, cells = self._table, self._table.cells(fed)
        slots = table.slots[cells]
        is_missing, is_prefill = slots == NO_SLOT, table.state["is_prefilling"][fed.rows]
        is_shared = self.allocator.is_shared(slots) & ~is_missing & ~is_prefill[fed.lists.owner]
        if is_shared.any():
            # Harmless if there is no room: the row's next pass feeds the same positions.
            self.allocator.release(slots[is_shared])
            table.slots[cells[is_shared]] = NO_SLOT
        if len(lacking := cells[is_missing | is_shared]) > self.num_spare:
            return False
        if len(lacking):
            table.slots[lacking] = self._take_slots(len(lacking))
            num_slots, self._headroom = table.state["num_slots"], None
            num_slots[fed.rows] = np.maximum(num_slots[fed.rows], fed.last + 1)
        return not self.window_slots or self.window_slots.reserve(table.slots[cells])

    @property
    def num_spare(self) -> int:
        """Slots that no sequence uses at this moment."""
        return self.allocator.capacity - self.allocator.num_in_use

    def note_shortage(self) -> None:
        """Admit more warily, since the running sequences have outgrown the cache."""
        self._expected_tokens = min(2 * self._expected_tokens + 1, self.allocator.capacity)
        self._headroom = None

    def advance(self, fed: Positions, answered: np.ndarray) -> None:
        """Note that a pass has run, and has given sound logits for the rows `answered`.

        Only then is a prompt shared: a NaN late in a prompt spreads to its start.
        """
        state, self._headroom = self._table.state, None
        self.policy.advance(state, fed.rows, fed.last + 1)
        if not len(prefilled := answered[state["is_prefilling"][answered]]):
            return
        state["is_prefilling"][prefilled] = False
        self._prefixes.note_computed(prefilled.tolist())
        waiting = np.flatnonzero(self._table.is_live & (state["prefill_source"] >= 0))
        if not len(woken := waiting[~state["is_prefilling"][state["prefill_source"][waiting]]]):
            return
        forks = woken[state["is_fork"][woken]]
        for name in ("refreshed_block", "refresh_age"):
            state[name][forks] = state[name][state["prefill_source"][forks]]
        state["prefill_source"][woken], state["is_fork"][woken] = -1, False

    def add_drafts(self, rows: np.ndarray) -> np.ndarray:
        """Return copies of some rows, which share their slots. `release` them within the step."""
        clones = self._table.clone(rows)
        self.allocator.share(self._slots_of(clones))
        return clones

    def accept_draft(self, row: int, draft: int) -> None:
        """Give a row its draft's keys and values. Its own go when the draft is dropped."""
        table, own, other = self._table, self._table.span(row), self._table.span(draft)
        table.slots[own], table.slots[other] = table.slots[other].copy(), table.slots[own].copy()
        for name in _SLOT_FIELDS:
            table.state[name][row] = table.state[name][draft]

    def release(self, rows: np.ndarray) -> None:
        """Free some rows and their slots."""
        self.allocator.release(self._slots_of(rows))
        self._table.remove(rows)

    @property
    def _slots_in_use(self) -> int:
        return self.allocator.num_in_use if self._grows else self._slots_reserved

    def _promised(self) -> tuple[int, int]:
        """Return the slots that the rows will probably need, and the most that windows will."""
        if self._headroom is None:
            self._headroom, self._in_windows = self._growth_of(self._table.rows())
        return self._slots_in_use + self._headroom, self._in_windows

    def _budget_for(self, num_slots: int, in_windows: int) -> int:
        return self._window.budget_for(num_slots, in_windows) if self._window else num_slots

    def _size(self, request: Request) -> tuple[int, int]:
        """Return what `_promised` would be if a waiting request ran alone."""
        canvas, choices = request.spec.canvas, request.open_choices()
        if not self._grows or request.parts:
            lengths, shared = [c.spec.canvas.total_length for c in choices], 0
        else:
            state = {**layout_of(canvas), "block_end": np.array([c.next_end for c in choices])}
            lengths, shared = self._expected_length(state).tolist(), canvas.shared_length
        spans = [choice.spec.window_span for choice in choices] if self._window else []
        return sum(lengths) - (len(choices) - 1) * shared, sum(map(min, lengths, spans))

    def _match(self, request: Request, spec: RequestSpec, row: int | None = None) -> PrefixMatch:
        match, windows = self._prefixes.match(request, spec, row), self.window_slots
        return match if not windows or windows.can_start_from(match) else NO_MATCH

    def _matched(self, request: Request) -> np.ndarray:
        return self._match(request, request.open_choices()[0].spec).slots

    def _enter_prompt(self, request: Request, choice: Choice) -> PrefixMatch:
        match = self._match(request, choice.spec, choice.row)
        self.tokens_reused += len(match.slots)
        # After a preemption it may find its own prompt, which it had to compute.
        if request.cached_tokens is None or len(match.slots) < request.cached_tokens:
            request.cached_tokens = len(match.slots)
        return match

    def _match_with_first(self, first: Choice, choice: Choice) -> tuple[PrefixMatch, bool]:
        """Return what a choice shares with its request's first, and whether it is a fork."""
        spec = choice.spec
        assert first.row is not None
        is_fork = first.passes == choice.passes == 0 and not spec.model.noise.is_random
        length = None if is_fork and not self._grows else spec.canvas.shared_length
        slots = self._table.slots[self._table.span(first.row)][:length]
        return PrefixMatch(slots, first.row) if is_fork or len(slots) else NO_MATCH, is_fork

    def _add_rows(self, choices: list[Choice]) -> np.ndarray:
        table = self._table
        if new := [choice for choice in choices if choice.saved is None]:
            rows = table.add(new, new_sequences([c.spec for c in new], [c.key for c in new]))
            self._start(rows)
            for choice, row in zip(new, rows.tolist(), strict=True):
                choice.row = row
        for choice in choices:
            if choice.saved:
                choice.row, choice.saved = int(table.add([choice], choice.saved)[0]), None
        rows, state = np.array([choice.row for choice in choices]), table.state
        state["passes_missed"][rows], state["refreshed_block"][rows] = 0, -1
        state["is_prefilling"][rows] = True
        return rows

    def _give_slots(self, rows: np.ndarray, shared: list[np.ndarray]) -> None:
        """`shared` has each row's leading slots. Some are views of rows that have none yet."""
        table, state, known = self._table, self._table.state.take(rows), np.concatenate(shared)
        lengths = _current_length(state) if self._grows else state["total_length"]
        is_coming, leading = known == NO_SLOT, ranges(state["base"], state["num_stored"])
        self.allocator.share(known[~is_coming])  # first, since taking slots may drop their prompt
        own = table.cells(Positions.between(rows, state["num_stored"], lengths))
        table.slots[leading], table.slots[own] = known, self._take_slots(len(own))
        if is_coming.any():
            for base, slots in zip(state["base"].tolist(), shared, strict=True):
                table.slots[base : base + len(slots)] = slots
            self.allocator.share(table.slots[leading[is_coming]])
        table.state["num_slots"][rows] = lengths
        if not self._grows:
            self._slots_reserved += int(lengths.sum())
        elif self._headroom is not None:
            headroom, in_windows = self._growth_of(rows)
            self._headroom += headroom
            self._in_windows += in_windows

    def _remove_rows(self, rows: np.ndarray) -> None:
        table, self._headroom = self._table, None
        if not self._grows:
            self._slots_reserved -= int(table.state["total_length"][rows].sum())
        for row in rows.tolist():
            table.choices[row].row = None
            del self.requests[row]
        self._prefixes.note_gone(rows.tolist())
        self.release(rows)

    def _take_slots(self, count: int) -> np.ndarray:
        self._prefixes.make_free(count)
        slots = self.allocator.allocate(count)
        if self.window_slots:
            self.window_slots.forget(slots)
        return slots

    def _slots_of(self, rows: np.ndarray) -> np.ndarray:
        slots = self._table.slots[self._table.all_cells(rows)]
        held: np.ndarray = slots[slots != NO_SLOT]
        return held

    def _expected_length(self, state: Any) -> Any:
        """Return how long sequences will probably get: at least one block more than now."""
        typical = state["answer_start"] + int(self._expected_tokens)
        length = np.maximum(_current_length(state) + state["block_size"], typical)
        return np.minimum(length, state["total_length"])

    def _growth_of(self, rows: np.ndarray) -> tuple[int, int]:
        """Return the slots that some rows will probably add, and the most in their windows."""
        if not self._grows:
            return 0, 0
        lengths = self._expected_length(state := self._table.state.take(rows))
        in_windows = np.minimum(lengths, self._window_spans(rows)).sum() if self._window else 0
        return int(np.maximum(0, lengths - state["num_slots"]).sum()), int(in_windows)

    def _window_spans(self, rows: np.ndarray) -> np.ndarray:
        return np.array([self._table.choices[row].spec.window_span for row in rows.tolist()], int)


def _current_length(state: Any) -> Any:
    """Return where the open block of block-causal sequences ends."""
    return np.minimum(blocks_of(state).end(state["block_end"] - 1), state["total_length"])


class WindowSlots:
    """The slots of the layers with a sliding window, which are reused once it has passed them.

    One is lent to each of the cache's slots, from when that is fed until it is needed elsewhere.
    Sequences that share a slot thus share its window slot. One that lies in no sequence's window
    is spare, but keeps its keys for as long as it can, since a later prompt may start with them.

    Args:
        size: The window's.
        capacity: How many window slots there are.
        table: Says where the windows are.
        allocator: That of the cache's slots.
    """

    def __init__(
        self, size: int, capacity: int, table: SequenceTable, allocator: SlotAllocator
    ) -> None:
        self.size = size
        self._table = table
        self._allocator = allocator
        self._lent = np.full(allocator.capacity, NO_SLOT, np.int32)  # by the cache's slot
        self._borrowers = np.full(capacity, NO_SLOT, np.int32)  # the other way round
        self._used_at = np.zeros(capacity, np.int64)
        self._clock = 0

    def of(self, slots: np.ndarray) -> np.ndarray:
        """Return the window slot of each of some slots, or `NO_SLOT`."""
        return np.where(slots == NO_SLOT, NO_SLOT, self._lent[slots])

    def starts(self, rows: np.ndarray) -> np.ndarray:
        """Return the first position that a later pass of each row may see."""
        state = self._table.state.take(rows)
        stored, answer = state["num_stored"], blocks_of(state).start(state["answer_start"])
        # A query may rewrite any of its answer.
        fed = np.where(state["denoiser"] == QUERY_DENOISER, np.minimum(stored, answer), stored)
        starts: np.ndarray = np.maximum(0, fed - self.size)
        return starts

    def can_start_from(self, match: PrefixMatch) -> bool:
        """Return whether the window at the end of a prefix is still here, or is yet to be fed."""
        end = len(match.slots)
        known = end if match.source < 0 else min(end, self.starts(np.array([match.source]))[0])
        own = self.of(match.slots[max(0, end - self.size) : known])
        if is_whole := bool((own != NO_SLOT).all()):
            self._used_at[own] = self._clock
        return is_whole

    def reserve(self, slots: np.ndarray) -> bool:
        """Lend to those of some slots that lack a window slot, if there are enough."""
        if not len(slots := slots[self._lent[slots] == NO_SLOT]):
            return True
        if len(taken := self._spare(len(slots))) < len(slots):
            return False
        self.forget(self._borrowers[taken])
        self._clock += 1
        self._lent[slots], self._borrowers[taken], self._used_at[taken] = taken, slots, self._clock
        return True

    def forget(self, slots: np.ndarray) -> None:
        """Take back any window slots of some slots."""
        slots = slots[self.of(slots) != NO_SLOT]
        self._borrowers[self._lent[slots]], self._lent[slots] = NO_SLOT, NO_SLOT

    def _spare(self, count: int) -> np.ndarray:
        """Return up to so many: first those that hold nothing, then the least recently used."""
        table, borrowers = self._table, self._borrowers
        is_empty = (borrowers == NO_SLOT) | self._allocator.is_free(borrowers)
        if len(empty := np.flatnonzero(is_empty)) >= count:
            return empty[:count]
        rows, is_taken = np.flatnonzero(table.is_live), is_empty.copy()
        windows = Positions.between(rows, self.starts(rows), table.state["num_slots"][rows])
        needed = self.of(table.slots[table.cells(windows)])
        is_taken[needed[needed != NO_SLOT]] = True
        behind = np.flatnonzero(~is_taken)
        return np.concatenate([empty, behind[self._used_at[behind].argsort(kind="stable")]])[:count]
