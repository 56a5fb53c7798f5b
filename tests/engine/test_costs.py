"""No parameter buys work that the request's tokens do not pay for."""

import tracemalloc
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dfastllm import ValidationError
from dfastllm.engine.decoding import rules
from dfastllm.engine.decoding.text import detokenizer
from tests.support.cores import add, core_on, finish
from tests.support.tiny import chat, greedy
from tests.support.tool_models import function

HUGE = 2**20


def test_a_schedule_takes_no_room_for_its_empty_steps():
    tracemalloc.start()
    rng = np.random.default_rng(0)
    each = [rules.origin(9, HUGE, rng), rules.linear(9, HUGE), rules.dream(9, HUGE)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [sum(quotas) for quotas in each] == [9] * 3
    assert peak < HUGE


@pytest.mark.parametrize("schedule", [rules.linear, rules.dream])
def test_leaving_out_the_empty_steps_changes_no_quota(monkeypatch, schedule):
    cases = list(product([3, 100, 1500], [5000, 70_000]))
    short = [schedule.__wrapped__(*case) for case in cases]
    monkeypatch.setattr(rules, "_ALL_STEPS_UP_TO", HUGE)
    assert short == [schedule.__wrapped__(*case) for case in cases]


def test_origin_gives_each_step_the_same_share():
    quotas = rules.origin(40_000, 4, np.random.default_rng(0))
    assert quotas == pytest.approx([10_000] * 4, rel=0.03)


@pytest.mark.parametrize("name", ["tiny-llada", "tiny-dream", "tiny-bd3lm"])
def test_tokens_saved_under_another_schedule_are_kept_and_finished(models, name):
    """Release 0.1 drew other numbers from a seed, and with them other quotas."""
    core = core_on(models(name))
    old = greedy(remasking="origin", steps=6, block_length=8, ignore_eos=True, seed=1)
    add(core, chat("copy 123"), old)
    log = [record for update in finish(core) for record in update.records]
    for cut in range(1, len(log)):
        request = add(core, chat("copy 123"), old.replace(seed=cut + 1))
        request.restore(log[:cut])
        tokens = finish(core)[-1].outcome.outputs[0].token_ids
        assert len(tokens) == 16
        assert core.model.mask_id not in tokens
        assert all(tokens[c.offset] == c.token_id for r in log[:cut] for c in r.commits)


def test_a_block_beyond_the_context_is_not_blamed_on_the_prompt(models):
    with pytest.raises(ValidationError, match="block_length cannot exceed the context"):
        add(core_on(models("tiny-llada2-moe")), "a", greedy(block_length=HUGE))


def test_stop_strings_cost_a_few_searches_for_each_character(monkeypatch):
    searches, search = [], detokenizer.bisect_left
    monkeypatch.setattr(detokenizer, "bisect_left", lambda *a: searches.append(1) or search(*a))
    stops = [*("a" + chr(200 + n) * 1023 for n in range(63)), "a" * 1023 + "b"]
    text = detokenizer.Detokenizer(stops)
    assert not any(text.add(b"a") for _ in range(2000))
    assert text.add(b"b")
    assert text.text == "a" * (2000 - 1023)
    assert 2000 <= len(searches) <= 4000


@given(st.lists(st.text("ab", min_size=1, max_size=4), max_size=4), st.text("ab", max_size=9))
def test_exactly_what_may_begin_a_stop_string_is_held_back(stops, written):
    text = detokenizer.Detokenizer(stops)
    if not text.add(written.encode()):
        held = (n for n in range(len(written)) if any(s.startswith(written[n:]) for s in stops))
        assert text.text == written[: next(held, None)]


MEGABYTE = "x" * HUGE
LABELS = ["".join(letters) for letters in product("abcdefghi", repeat=3)]


@pytest.mark.parametrize(
    ("prompt", "fields", "cause"),
    [
        (chat("a"), {"steps_per_block": 257}, "steps_per_block cannot exceed 256"),
        (chat("a"), {"one_of": LABELS, "probabilities": True, "n": 128}, "lower n"),
        ("a" * 600, {}, "prompt is too long: it has 601 tokens"),
        ("a" * 505, {"form": "[[a: 16]]"}, "prompt is too long: .* what follows"),
        ("a" * 300, {"cache": "none"}, "prompt is too long: .* a batch holds 256"),
        (chat("") * 513, {}, "prompt is too long: it has 513 messages"),
        (chat(MEGABYTE), {}, "prompt is too long: .* characters"),
        ([{**chat("a")[0], "name": MEGABYTE}], {}, "prompt is too long: .* characters"),
        (chat("a"), {"chat_template_kwargs": {"enable_thinking": MEGABYTE}}, "characters"),
        (chat("a"), {"tools": [function("f", description=MEGABYTE)]}, "characters"),
    ],
    ids=range(10),
)
def test_what_is_too_much_is_refused_before_it_runs(models, prompt, fields, cause):
    core = core_on(models("tiny-diffusion-gemma"), max_tokens_per_batch=256)
    with pytest.raises(ValidationError, match=cause):
        add(core, prompt, greedy(**fields))
