"""One forward pass, from the sequence table to the device and back."""

from collections.abc import Callable

import numpy as np

from dfastllm.engine.decoding.denoiser import Commits, Denoisers
from dfastllm.engine.decoding.questions.denoiser import QueryDenoiser
from dfastllm.engine.decoding.table import SequenceTable
from dfastllm.engine.kv.cache import KVCache
from dfastllm.engine.limits import Limits
from dfastllm.engine.models.model import Model
from dfastllm.engine.runner.executor import Executor
from dfastllm.engine.runner.forward_batch import Sampled
from dfastllm.engine.runner.inputs import PassPlan, build_batch, outputs_for, with_window_slots
from dfastllm.engine.runner.speculation import Drafts, Speculator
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
