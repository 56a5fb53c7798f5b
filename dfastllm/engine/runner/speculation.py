"""Lossless draft-and-verify: a pass also runs guesses at a choice's next states.

A guess is kept only if the real rule, given the real logits, arrives at the very same state.
"""

import math
from collections.abc import Iterator
from copy import copy
from itertools import islice

import numpy as np

from dfastllm.engine.decoding import denoiser
from dfastllm.engine.decoding.choice import Choice
from dfastllm.engine.decoding.query import Answer
from dfastllm.engine.kv.cache import Caches
from dfastllm.engine.runner.feeds import Feed, Plan, Turn


def add_drafts(feeds: list[Feed], caches: Caches, depth: int, room: int) -> None:
    """Fill a pass's spare room with drafts: every feed's first, then every feed's second."""
    chains = {feed: islice(_guesses(feed), depth) for feed in feeds if feed.plan.rows}
    while chains:
        for feed, chain in list(chains.items()):
            previous, turn = (feed.drafts or [feed])[-1], next(chain, None)
            window = copy(previous.cache.window)
            window.advance(previous.plan.block, previous.plan.fed)
            plan = turn and Plan.of(turn, window)
            # A draft reads the cache as it is now, so it must redo all that those before it store.
            if (
                not (turn and plan and _covers(plan.fed, previous.plan.fed))
                or len(plan.fed) > room
                or not caches.has_room(feed.cache.extent.length)
            ):
                del chains[feed]
                continue
            room -= len(plan.fed)
            feed.drafts.append(Feed(turn, caches.clone(feed.cache, window), plan))


def confirmed_drafts(feed: Feed) -> list[Feed]:
    """Return the leading drafts that the pass's answers lead to."""
    for count, (before, draft) in enumerate(zip([feed, *feed.drafts], feed.drafts, strict=False)):
        answer = before.cache.last_answer
        if answer is None or any(map(math.isnan, answer.candidates.logprobs)):
            return feed.drafts[:count]
        if not np.array_equal(_after(before.turn.choice, answer).tokens, draft.turn.choice.tokens):
            return feed.drafts[:count]
    return feed.drafts


def _guesses(feed: Feed) -> Iterator[Turn]:
    """Yield the states that would follow if the model went on giving its last answer."""
    turn, last = feed.turn, feed.cache.last_answer
    if last is None or turn.choice.grammar:  # a grammar's first token needs a fresh draw
        return
    while answer := last.repeated_for(turn.query):
        guess = _after(turn.choice, answer)
        if guess.finish_reason:
            return
        turn = Turn(guess, denoiser.ask(guess))
        yield turn


def _after(choice: Choice, answer: Answer) -> Choice:
    following = choice.fork()
    following.apply(denoiser.decide(choice, *answer))
    return following


def _covers(outer: range, inner: range) -> bool:
    return outer.start <= inner.start and inner.stop <= outer.stop
