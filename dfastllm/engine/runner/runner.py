"""One forward pass, from the sequence table to the device and back."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dfastllm.engine.decoding.denoiser import Commits, Denoiser, Denoisers
from dfastllm.engine.decoding.questions.queries import QueryDenoiser
from dfastllm.engine.decoding.table import RUNNING, TEXT_DENOISER, Positions, SequenceTable
from dfastllm.engine.kv.cache import KVCache
from dfastllm.engine.limits import Limits
from dfastllm.engine.models.catalog import Family
from dfastllm.engine.models.model import Model
from dfastllm.engine.runner.executor import Executor
from dfastllm.engine.runner.forward_batch import Sampled
from dfastllm.engine.runner.inputs import PassPlan, build_batch, outputs_for, with_window_slots
from dfastllm.engine.scheduler import fill_pass


class Runner:
    """Plans a pass, launches it, and commits its tokens. Until `commit`, a pass can be given up.

    A second pass, over other rows, can be launched before the first has been committed.

    Attributes:
        pass_tokens: The most that a pass feeds. It may be lowered.
    """

    def __init__(self, model: Model, limits: Limits) -> None:
        self.table = SequenceTable(model.noise.columns)
        each = model.noise.denoiser(model, self.table), QueryDenoiser(model, self.table)
        self._denoiser = Denoisers(self.table, each)
        self.cache = KVCache(model, self.table, limits, self._denoiser.start)
        self.executor = Executor(model, limits.cache_tokens)
        self.forward_passes = self.tokens_fed = self.tokens_read = 0
        self.pass_tokens = limits.pass_tokens
        self._model = model
        self._limits = limits
        self._speculator = Speculator(self.table, self.cache, self._denoiser, model.family)
        self._drafts: list[Drafts] = []

    def plan(self, rows: np.ndarray) -> PassPlan:
        """Return what some rows would feed and predict, as far as that fits one pass."""
        state, policy = self.table.state, self.cache.policy
        rows = rows[~self.table.is_in_flight[rows]]
        forks, rows = rows[state["is_fork"][rows]], rows[state["prefill_source"][rows] < 0]
        targets, own = self._denoiser.select(rows), state.take(rows)
        outputs = outputs_for(self._model.family, self.table, targets)
        starts, wanted_ends = policy.span(own, first := outputs.first, outputs.last)
        sizes = wanted_ends - starts - self.table.count_hidden(rows, wanted_ends)

        def cut(number: int, room: int) -> int:
            start = starts[number]
            return int(policy.chunk_end(own[number], start, room, first[number]) - start)

        asked, limits = sizes.copy(), self.cache.feed_limits(rows, wanted_ends)
        for number in np.flatnonzero(limits < wanted_ends).tolist():
            asked[number] = cut(number, limits[number] - starts[number])
        granted = fill_pass(asked, own["priority"], own["passes_missed"], self.pass_tokens, cut)
        ends = np.where(granted == sizes, wanted_ends, starts + granted)
        is_fed, readers = ends > starts, np.flatnonzero(ends == wanted_ends)
        fed = self.table.visible(rows[is_fed], starts[is_fed], ends[is_fed])
        if len(readers) == len(rows) and not len(forks):
            return PassPlan(fed, targets, readers)

        number_of = np.full(len(state), -1)
        number_of[rows[readers]] = readers
        fork_sources = number_of[state["prefill_source"][forks]]
        sources = np.concatenate([readers, fork_sources[fork_sources >= 0]])
        reading = np.concatenate([rows[readers], forks[fork_sources >= 0]])
        targets = targets.take(sources)[0]._replace(rows=reading)
        return PassPlan(fed, targets, (is_fed.cumsum() - 1)[sources])

    def plan_ahead(self, current: PassPlan) -> PassPlan | None:
        """Return a pass to queue behind the one in flight, with its slots, if that costs nothing.

        It must be at least half full, since a device runs small passes badly. And it must not take
        the turn of a row in flight: of a more urgent one, or one that `fill_pass` would put first.
        """
        table = self.table
        if self._limits.drafts or not (table.is_live & ~table.is_in_flight).any():
            return None
        plan = self.plan(table.rows())
        if 2 * len(plan.fed.values) < self.pass_tokens:
            return None
        now, later = (table.state.take(each.fed.rows) for each in (current, plan))
        # A prompt's size says nothing of the next feed, and most labels have none.
        ranks = (current.fed.lists.lengths << now["priority"])[~now["is_prefilling"]]
        is_first = 2 * ranks < (plan.fed.lists.lengths << later["priority"]).max()
        if is_first.any() or now["priority"].min() < later["priority"].max():
            return None
        return plan if self.cache.reserve(plan.fed) else None

    def launch(self, plan: PassPlan) -> Callable[[], Sampled]:
        """Start a plan whose slots have been reserved. Follow it with `commit` or `release`."""
        whole = plan
        if depth := self._limits.drafts:
            room = self.pass_tokens - len(plan.fed.values)
            self._drafts = self._speculator.propose(plan, depth, room)
            whole = PassPlan.join([plan, *(drafts.plan for drafts in self._drafts)])
        table, windows = self.table, self.cache.window_slots
        batch = build_batch(self._model, table, whole, self._denoiser.reads(whole.targets))
        wait = self.executor.launch(with_window_slots(batch, windows) if windows else batch)
        table.is_in_flight[plan.fed.rows] = table.is_in_flight[plan.targets.rows] = True
        table.state["passes_missed"][table.state["prefill_source"] < 0] += 1
        table.state["passes_missed"][plan.fed.rows] = 0
        return wait

    def commit(self, plan: PassPlan, sampled: Sampled) -> list[Commits]:
        """Take a pass's step, and then any that drafts got right."""
        drafted = [drafts.plan for drafts in self._drafts]
        self.forward_passes += 1
        self.tokens_fed += sum(len(each.fed.values) for each in (plan, *drafted))
        self.tokens_read += len(sampled.token_ids)
        targets, real = plan.targets, sampled.take(slice(len(plan.targets.values)))
        is_sound = targets.lists.count(np.isnan(real.logprobs)) == 0
        self.cache.advance(plan.fed, targets.rows[is_sound & self.table.is_live[targets.rows]])
        steps = [self._denoiser.commit(targets, real)] if len(targets.rows) else []
        if self._limits.drafts:
            steps += self._speculator.verify(targets, self._drafts, sampled)
        self.release(plan)
        return steps

    def release(self, plan: PassPlan) -> None:
        """Free what a launched pass took for itself."""
        self.table.is_in_flight[plan.fed.rows] = self.table.is_in_flight[plan.targets.rows] = False
        self._speculator.drop_drafts()
        self._drafts = []


class Drafts(NamedTuple):
    """One step of guesses. Each has a row of its own.

    Attributes:
        plan: What they feed and predict.
        origins: The real row that each is a guess for.
        guessed: The positions at which each may differ from the state before it.
    """

    plan: PassPlan
    origins: np.ndarray
    guessed: Positions


class Speculator:
    """Lossless draft-and-verify: a pass also runs guesses at each sequence's next states.

    It guesses that the model will go on making its last predictions. A guess is kept only if the
    real rule, given the real logits, arrives at the very same state.
    """

    def __init__(
        self, table: SequenceTable, cache: KVCache, denoiser: Denoiser, family: Family
    ) -> None:
        self._table = table
        self._cache = cache
        self._denoiser = denoiser
        self._family = family
        self._rows: list[int] = []
        self._last: tuple[np.ndarray, Sampled] | None = None  # sorted by `_keys`

    def propose(self, plan: PassPlan, depth: int, room: int) -> list[Drafts]:
        """Fill a pass's spare room: with every sequence's first draft, then its second."""
        levels: list[Drafts] = []
        origins = plan.targets.rows
        while len(levels) < depth and (drafts := self._next_drafts(plan, origins, room)):
            levels.append(drafts)
            plan, origins = drafts.plan, drafts.origins
            room -= len(plan.fed.values)
        return levels

    def verify(self, targets: Positions, levels: list[Drafts], sampled: Sampled) -> list[Commits]:
        """Commit the further steps that the drafts got right, after the real step's commit.

        Args:
            targets: What the real rows predicted.
            levels: As `propose` returned them.
            sampled: For `targets`, and then for each level.
        """
        table, steps, start = self._table, [], len(targets.values)
        confirmed, predictions = targets.rows, [(self._keys(targets), np.arange(start))]
        for plan, origins, guessed in levels:
            self._cache.advance(plan.fed, plan.fed.rows)
            real = guessed._replace(rows=origins)
            differs = table.tokens[table.cells(real)] != table.tokens[table.cells(guessed)]
            is_open = np.isin(origins, confirmed) & (table.state["ending"][origins] == RUNNING)
            right, items = plan.targets.take(
                kept := np.flatnonzero(is_open & (guessed.lists.count(differs) == 0))
            )
            if not len(confirmed := origins[kept]):
                break
            for row, draft in zip(confirmed.tolist(), right.rows.tolist(), strict=True):
                self._cache.accept_draft(row, draft)
            right, items = right._replace(rows=confirmed), start + items
            steps.append(self._denoiser.commit(right, sampled.take(items)))
            predictions.append((self._keys(right), items))
            start += len(plan.targets.values)
        keys, items = map(np.concatenate, zip(*predictions, strict=True))
        order = keys.argsort(kind="stable")
        self._last = keys[order], sampled.take(items[order])
        return steps

    def drop_drafts(self) -> None:
        """Free all drafts' rows. This must follow `propose`, whatever becomes of the pass."""
        if self._rows:
            self._cache.release(np.array(self._rows))
            self._rows = []

    def _next_drafts(self, before: PassPlan, origins: np.ndarray, room: int) -> Drafts | None:
        table, cache = self._table, self._cache
        if self._last is None or not len(self._last[0]) or room <= 0:
            return None
        (keys, predictions), wanted = self._last, self._keys(before.targets)
        found = keys.searchsorted(wanted, side="right") - 1
        state = table.state.take(before.targets.rows)
        # A grammar's first token needs a fresh draw.
        can_guess = before.targets.lists.count(keys[found] != wanted) == 0
        can_guess &= ~state["has_grammar"] & ~state["is_prefilling"]
        can_guess &= state["denoiser"] == TEXT_DENOISER  # any other's step changes its choice
        if not len(numbers := np.flatnonzero(can_guess)[:room]):
            return None

        guessed, items = before.targets.take(numbers)
        guessed = guessed._replace(rows=(drafts := cache.add_drafts(guessed.rows)))
        self._rows += drafts.tolist()
        # A draft reads what its source writes in this very pass, since a layer writes first.
        cache.policy.advance(table.state, drafts, before.fed.last[before.sources[numbers]] + 1)
        self._denoiser.commit(guessed, predictions.take(found[items]))

        going_on = np.flatnonzero(table.state["ending"][drafts] == RUNNING)
        targets = self._denoiser.select(drafts[going_on])
        outputs = outputs_for(self._family, table, targets)
        starts, ends = cache.policy.span(
            table.state.take(targets.rows), outputs.first, outputs.last
        )
        sizes = ends - starts - table.count_hidden(targets.rows, ends)
        fitting = np.flatnonzero(sizes.cumsum() <= min(room, cache.num_spare))
        fed = table.visible(targets.rows[fitting], starts[fitting], ends[fitting])
        if not (len(fitting) and cache.reserve(fed)):
            return None
        plan, kept = PassPlan(fed, targets.take(fitting)[0], fitting), going_on[fitting]
        return Drafts(plan, origins[numbers][kept], guessed.take(kept)[0])

    def _keys(self, positions: Positions) -> np.ndarray:
        """Name positions in a way that lasts from pass to pass, and is the same for a draft."""
        ids = self._table.state["sequence_id"][positions.rows]
        keys: np.ndarray = (ids[positions.lists.owner] << 24) + positions.values
        return keys
