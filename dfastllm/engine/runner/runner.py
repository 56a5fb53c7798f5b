"""One forward pass for many choices."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from dfastllm.engine.decoding.choice import Choice
from dfastllm.engine.decoding.query import Answer
from dfastllm.engine.kv.cache import Caches
from dfastllm.engine.kv.pool import KVPool
from dfastllm.engine.models.model import Model, kv_shape
from dfastllm.engine.runner.feeds import Feed, Plan, Turn, fill_pass
from dfastllm.engine.runner.sampler import Sampler
from dfastllm.engine.runner.speculation import add_drafts, confirmed_drafts

Answers = dict[Choice, list[Answer]]


@dataclass(frozen=True, kw_only=True)
class Limits:
    """How much a runner holds and does.

    Attributes:
        pool_tokens: Slots in the KV pool.
        pass_tokens: Tokens fed to one pass.
        idle_prompts: Finished sequences that are kept for prefix reuse.
        drafts: Speculative steps for each choice in a pass.
    """

    pool_tokens: int
    pass_tokens: int
    idle_prompts: int = 0
    drafts: int = 0


class Runner:
    """Packs the tokens that each choice needs into one row."""

    def __init__(self, model: Model, limits: Limits) -> None:
        self._model = model
        self._limits = limits
        self._sampler = Sampler(model)
        pool = KVPool(kv_shape(model.module.config), limits.pool_tokens, model.dtype, model.device)
        self.caches = Caches(pool, limits.idle_prompts)
        self.forward_passes = 0
        self.tokens_fed = 0

    @torch.inference_mode()
    def run(self, turns: Sequence[Turn]) -> Answers:
        """Run one pass. If this raises, the same turns can be run again.

        Returns:
            The answers for each choice to commit, in order: none if it has to wait, and several
            if its drafts were right.
        """
        feeds = fill_pass(self._plan(turns), self._limits.pass_tokens)
        if not feeds:
            return {}
        try:
            if self._limits.drafts:
                room = self._limits.pass_tokens - sum(len(feed.plan.fed) for feed in feeds)
                add_drafts(feeds, self.caches, self._limits.drafts, room)
            # The current GPU belongs to the thread, and compiled graphs and pinned memory use it.
            with torch.accelerator.device_index(self._model.device.index):
                answers = self._forward([*feeds, *(d for feed in feeds for d in feed.drafts)])
            for feed in feeds:
                if feed.drafts:
                    self._take_confirmed_drafts(feed, answers)
        finally:
            for draft in (draft for feed in feeds for draft in feed.drafts):
                self.caches.drop(draft.cache)
        for feed in feeds:
            self._share(feed)
        return answers

    def _plan(self, turns: Sequence[Turn]) -> list[Feed]:
        feeds: list[Feed] = []
        for turn in turns:
            if feeds and _is_same_pass(feeds[-1].turn, turn):
                feeds[-1].riders.append(turn)
            elif cache := self.caches.open(turn.choice, turn.priority):
                feeds.append(Feed(turn, cache, Plan.of(turn, cache.window)))
        return feeds

    def _forward(self, feeds: Sequence[Feed]) -> Answers:
        token_ids, read_rows, num_fed = [], [], 0
        for feed in feeds:
            _, rows, fed, _ = feed.plan
            token_ids.append(feed.turn.choice.tokens[fed.start : fed.stop])
            read_rows += [num_fed + row - fed.start for row in rows] * len(feed.readers)
            num_fed += len(fed)
        self.caches.pool.settle()
        segments = [feed.segment() for feed in feeds]
        hidden = self._model.hidden_states(
            np.concatenate(token_ids), segments, self.caches.pool, read_rows
        )
        readers = [turn for feed in feeds for turn in feed.readers]
        sampled = self._sampler.sample(hidden, [turn.query for turn in readers])
        answers = {t.choice: [Answer(t.query, c)] for t, c in zip(readers, sampled, strict=True)}

        for feed in feeds:
            feed.cache.window.advance(feed.plan.block, feed.plan.fed)
            feed.cache.last_answer = answers[feed.turn.choice][0] if feed.readers else None
        self.forward_passes += 1
        self.tokens_fed += num_fed
        return answers

    def _take_confirmed_drafts(self, feed: Feed, answers: Answers) -> None:
        if confirmed := confirmed_drafts(feed):
            answers[feed.turn.choice] += [answers[draft.turn.choice][0] for draft in confirmed]
            self.caches.adopt(feed.turn.choice, confirmed[-1].cache)
            feed.drafts.remove(confirmed[-1])

    def _share(self, feed: Feed) -> None:
        cache = feed.cache
        # A NaN late in a prompt spreads to its start, which a sound request might share.
        if cache.last_answer and not math.isnan(cache.last_answer.candidates.logprobs[0]):
            self.caches.note_prompt_stored(cache)
        for rider in feed.readers[1:]:
            self.caches.release(rider.choice)
            self.caches.adopt(rider.choice, self.caches.clone(cache, cache.window))


def _is_same_pass(first: Turn, second: Turn) -> bool:
    is_fresh = first.choice.step == second.choice.step == 0
    is_sibling = first.choice.task is second.choice.task
    return is_fresh and is_sibling and first.query.offsets == second.query.offsets
