"""The KV cache shares, grows and gives way, and no sequence ever reads a wrong key."""

import re
import sys
from collections import Counter
from pathlib import Path
from random import Random

import numpy as np
import psutil
import pytest
import torch
from hypothesis import strategies as st

from dfastllm import ValidationError
from dfastllm.engine.kernels.layer_ops import LayerOps
from dfastllm.engine.kv.pool import KVShape, bytes_per_token, new_pool
from dfastllm.engine.kv.prefixes import PrefixCache
from dfastllm.engine.runner.forward_batch import Sampled
from tests.support.cores import (
    PLAIN,
    PREAMBLE,
    add,
    check_nothing_is_held,
    core_on,
    finish,
    params_for,
    run,
    step,
    tokens_of,
)
from tests.support.short_forms import all_pairs, for_examples, long
from tests.support.tiny import greedy

CPU, SMAPS = torch.device("cpu"), Path("/proc/self/smaps")
GROWING = ["causal", "shifted", "bd3lm", "LLaDA2.1"]


class ModelOfThePool:
    """Stands in for the device. A slot holds the tokens that its key was computed from."""

    def __init__(self, core, random, is_async):
        self.is_async, self._random = is_async, random
        self._is_exact = not core.model.family.geometry.sees_whole_canvas
        self._table, self._allocator = core._runner.table, core._cache.allocator
        self._contents = {}

    def launch(self, batch):
        attention, written = batch.attention, batch.slots.tolist()
        assert len(set(written)) == len(written), "a slot has two writers"
        users = Counter(slot for slots in self._held() for slot in slots)
        assert len(users) == self._allocator.num_in_use
        assert users == Counter(dict(enumerate(self._allocator._users.tolist())))
        sequences = np.split(attention.key_slots, attention.key_starts[1:])
        rows = [self._row_of(slots) for slots in sequences]
        # A request that is alone in a pass that fails counts as the cause.
        if len({id(self._table.choices[r].spec) for r in rows}) > 1 and self._random.random() < 0.1:
            self._contents |= dict.fromkeys(written, "half written")
            raise RuntimeError("a pass failed between two layers")

        tokens = [self._table.tokens[self._table.span(row)].tolist() for row in rows]
        fed = zip(attention.queries.owner, attention.positions, attention.key_ends, strict=True)
        for slot, token, (owner, position, end) in zip(written, batch.token_ids, fed, strict=True):
            assert (sequences[owner][position], tokens[owner][position]) == (slot, token)
            self._contents[slot] = position, tokens[owner][:end]
        for row, slots, own in zip(rows, sequences, tokens, strict=True):
            blocks = self._table.choices[row].spec.canvas.blocks
            for position, slot in enumerate(slots.tolist()):
                stored_position, seen = self._contents[slot]
                assert stored_position == position
                if self._is_exact:
                    assert seen == own[: min(blocks.end(position), len(slots))]
                else:  # stale, but from an earlier state of this very sequence
                    assert all(a in (b, 100) for a, b in zip(seen, own, strict=True))
        count = len(batch.read_rows)
        confidence = np.array([self._random.choice([0.3, 0.99]) for _ in range(count)])
        token_ids = np.array(self._random.choices([5, 6, 97], [30, 5, 1], k=count), int)
        return lambda: Sampled(
            token_ids,
            -confidence,
            confidence,
            confidence,
            np.zeros((count, 2, 0)),
            np.empty(count, object),
            token_ids,
        )

    def _held(self):
        return [self._slots(row)[self._slots(row) >= 0].tolist() for row in self._table.choices]

    def _slots(self, row):
        return self._table.slots[self._table.span(row)]

    def _row_of(self, slots):
        rows = [
            r for r in self._table.choices if np.array_equal(self._slots(r)[: len(slots)], slots)
        ]
        return min(rows, key=lambda row: self._table.state["prefill_source"][row])


REQUESTS = st.fixed_dictionaries(
    {
        "shared": st.sampled_from([0, 16, 72, 96]),
        "own": st.integers(1, 9),
        "priority": st.integers(4, 6),
        "delay": st.integers(0, 6),
        "abort_after": st.sampled_from([None, None, None, 0, 1, 4]),
        "params": st.fixed_dictionaries(
            {
                "n": st.integers(1, 3),
                "max_tokens": st.sampled_from([1, 11, 40]),
                "mode": st.sampled_from(["standard", "fast", "turbo", "streaming"]),
                "cache": st.sampled_from([None, None, "none", "dual"]),
                "stop": st.sampled_from([[], ["&%"]]),
            }
        ),
    }
)


@pytest.mark.parametrize("name", ["tiny-dream", *GROWING])
@for_examples(
    25,
    80,
    requests=st.lists(REQUESTS, min_size=1, max_size=8),
    capacity=st.sampled_from([170, 250, 460]),
    cap=st.sampled_from([16, 100, 2048]),
    depth=st.sampled_from([0, 0, 2]),
    is_async=st.booleans(),
    random=st.integers(0, 999).map(Random),
)
def test_no_slot_has_two_writers_every_key_is_right_and_nothing_leaks(
    models, name, requests, capacity, cap, depth, is_async, random
):
    limits = {"max_tokens_per_batch": capacity, "max_tokens_per_pass": cap}
    core = core_on(models(name), max_batch_size=5, speculative_depth=depth, **limits)
    core._runner.executor = ModelOfThePool(core, random, is_async)
    core._cache._expected_tokens = 1  # so that it admits too many
    core._attempt = only_expected_failures(core._attempt)
    submitted, aborts, updates = [], [], []

    def advance():
        updates.extend(step(core))
        due = [request for request, when in aborts if when <= len(updates)]
        for update in core.abort(due) if due else ():
            updates.append(update)
            if update.evicted:
                core.add(update.request)

    for each in requests:
        params = params_for(name, ignore_eos=False, **each["params"])
        prompt = PREAMBLE[: each["shared"]] + [each["own"]] * each["own"]
        try:
            submitted.append(add(core, prompt, params, priority=each["priority"]))
        except ValidationError:
            continue
        if each["abort_after"] is not None:
            aborts.append((submitted[-1], len(updates) + each["abort_after"]))
        for _ in range(each["delay"]):
            advance()
    for _ in range(5000):
        if not core.has_work:
            break
        advance()
    ended = [update for update in updates if update.outcome]
    assert Counter(update.request for update in ended) == Counter(submitted)
    assert not [update.outcome for update in ended if isinstance(update.outcome, Exception)]
    check_nothing_is_held(core)


def only_expected_failures(attempt):
    """The engine survives any error in a pass, which would hide the model's assertions."""

    def checked(*arguments):
        result = attempt(*arguments)
        assert "between two layers" in getattr(result, "cause", "between two layers")
        return result

    return checked


@pytest.mark.parametrize("name", GROWING)
def test_rows_that_share_a_prefix_hold_it_once_and_run_in_one_batch(models, name):
    core = core_on(models(name), max_batch_size=64, max_tokens_per_batch=96 + 64 * 16)
    for row in range(64):
        add(core, PREAMBLE + [row] * 8, params_for(name, max_tokens=8))
    core.step()
    assert (core.stats().requests_running, core.stats().requests_waiting) == (64, 0)
    assert core.stats().tokens_in_use <= 96 + 64 * 16
    assert len(core.step()) >= 63, "all the others start as soon as the first has been prefilled"


@pytest.mark.parametrize("name", GROWING)
def test_the_choices_of_a_request_hold_its_prompt_once(models, name):
    params = params_for(name, n=16, max_tokens=8, temperature=1.0, seed=2)
    small = core_on(models(name), max_tokens_per_batch=96 + 16 * 9, prefix_reuse=False)
    expected = run(core_on(models(name), **PLAIN), [PREAMBLE], params.replace(cache="none"))
    assert tokens_of(run(small, [PREAMBLE], params)) == tokens_of(expected)


def test_a_draft_holds_only_what_it_feeds(models):
    core = core_on(models("bd3lm"), speculative_depth=3, max_tokens_per_batch=96 + 8 + 3 * 8)
    add(core, PREAMBLE, params_for("bd3lm", max_tokens=8, mode="standard"))
    core.step()
    before = core.stats().tokens_fed
    core.step()
    assert core.stats().tokens_fed - before == 4 * 8


@pytest.mark.parametrize("name", GROWING)
def test_a_generous_max_tokens_does_not_shrink_the_batch(models, name):
    core = core_on(models(name), max_batch_size=12, max_tokens_per_batch=1000)
    for row in range(12):
        add(core, [row] * 8, params_for(name, max_tokens=240))
    core.step()
    assert core.stats().requests_running == 12
    assert core.stats().tokens_in_use <= 12 * 24


@pytest.mark.parametrize("name", [long("causal"), "shifted", long("bd3lm"), long("LLaDA2.1")])
def test_when_room_runs_out_the_least_urgent_gives_way_and_goes_on_later(models, name):
    params = params_for(name, max_tokens=160, temperature=1.0, seed=7)
    prompts, priorities = [[row] * 8 for row in range(4)], [5, 9, 0, 5]
    core = core_on(models(name), max_tokens_per_batch=340)
    requests = [add(core, p, params, priority=n) for p, n in zip(prompts, priorities, strict=True)]
    updates = finish(core)
    evicted = [requests.index(update.request) for update in updates if update.evicted]
    assert evicted == [1, 3], "and none is admitted only to be evicted again"
    outcomes = {update.request: update.outcome for update in updates}
    expected = run(core_on(models(name), **PLAIN), prompts, params)
    assert tokens_of([outcomes[request] for request in requests]) == tokens_of(expected)
    passes = [outcomes[request].metrics.forward_passes for request in requests]
    assert passes == [output.metrics.forward_passes for output in expected]


def test_rows_that_just_fit_are_never_admitted_only_to_be_evicted(models):
    core, params = core_on(models("bd3lm"), max_tokens_per_batch=480), params_for("bd3lm")
    for row in range(60):
        add(core, [row] * 8, params.replace(steps=4))
    while core.has_work:
        assert not any(update.evicted for update in core.step())
        assert core.stats().requests_running in (0, 20)


def test_a_prefix_that_only_the_victim_holds_is_no_reason_to_evict_it(models):
    core, params = core_on(models("bd3lm"), max_tokens_per_batch=150), params_for("bd3lm")
    add(core, [1] * 64, params, priority=0)
    add(core, PREAMBLE[:48], params, priority=9)
    core.step()
    add(core, PREAMBLE[:48] + [2] * 16, params, priority=0)
    assert not any(update.evicted for update in core.step())


def test_a_starved_request_does_not_lose_its_place_with_anothers_prefill(models):
    core = core_on(models("causal"), max_batch_size=2, max_tokens_per_pass=16)
    leader = add(core, [*PREAMBLE, 1], greedy(), priority=5)
    core.step()
    starved = core.input_processor.prepare("starved", [*PREAMBLE, 2], greedy(), priority=9)
    starved.starved = True
    core.add(starved)
    core.step()
    add(core, [3], greedy(), priority=0)
    assert [update.request for update in core.step() if update.evicted] == [leader]


@pytest.mark.parametrize("cause", ["waiting", "preemptions"])
def test_a_request_that_starts_as_starved_needs_room_for_all_of_its_prompt(models, cause):
    """It would fit on the slots of another's prefill, but it may not wait for that."""
    limits = {"max_tokens_per_batch": 150, "max_tokens_per_pass": 16}
    core, params = core_on(models("causal"), **limits), params_for("causal", max_tokens=4)
    requests = [add(core, [*PREAMBLE, 1], params, priority=0)]
    core.step()
    if cause == "waiting":
        requests.append(add(core, [1] * 140, params, priority=0))
        core.scheduler._waits._limit = 0
    else:
        core.scheduler._slices._preemptions["test"] = 2
    requests.append(add(core, [*PREAMBLE, 2], params, priority=9))
    outcomes = {update.request: update.outcome for update in finish(core)}
    expected = run(core_on(models("causal"), **PLAIN), [each.prompt for each in requests], params)
    assert tokens_of(map(outcomes.get, requests)) == tokens_of(expected)
    check_nothing_is_held(core)


def test_where_there_is_room_a_prefix_is_looked_up_once_for_each_request(models, monkeypatch):
    core, lookups, match = core_on(models("causal")), [], PrefixCache.match
    monkeypatch.setattr(PrefixCache, "match", lambda *a: lookups.append(1) or match(*a))
    run(core, [[*PREAMBLE, row] for row in range(20)], greedy(max_tokens=1))
    assert (len(lookups), core.stats().tokens_reused) == (20, 19 * len(PREAMBLE))


def test_those_that_waited_for_an_aborted_prefill_go_on_without_it(models):
    core, params = core_on(models("causal"), max_tokens_per_pass=32), params_for("causal")
    prompts = [[*PREAMBLE, row] for row in range(3)]
    leader, *followers = (add(core, prompt, params) for prompt in prompts)
    core.step()
    updates = core.abort([leader, followers[0]])
    assert [(u.request, u.evicted) for u in updates if not u.outcome] == [(followers[1], True)]
    core.add(followers[1])
    last = finish(core)[-1]
    expected = run(core_on(models("causal"), **PLAIN), prompts[2:], params)
    assert tokens_of([last.outcome]) == tokens_of(expected)


@pytest.mark.parametrize(("name", "depth"), all_pairs(["tiny-dream", *GROWING], [2, 0]))
def test_a_pass_that_fails_between_layers_can_be_run_again(models, monkeypatch, name, depth):
    prompts = [PREAMBLE + [row] * (3 + row) for row in range(4)]
    params = params_for(name, max_tokens=20, n=2, temperature=1.0, seed=1, max_parallel_tokens=2)
    expected = run(core_on(models(name), **PLAIN), prompts, params)
    core, real, failures = (
        core_on(models(name), speculative_depth=depth),
        LayerOps.rotate_and_store,
        [],
    )

    def store(self, qkv, norms, rotary, cache, slots):
        if cache is core._runner.executor.pool[1] and is_first_try and is_first_try.pop():
            failures.append(
                real(self, [each * torch.nan for each in qkv], norms, rotary, cache, slots)
            )
            raise RuntimeError("the device stumbled")
        return real(self, qkv, norms, rotary, cache, slots)

    monkeypatch.setattr(LayerOps, "rotate_and_store", store)
    outcomes = dict.fromkeys(add(core, prompt, params) for prompt in prompts)
    while core.has_work:
        is_first_try = [len(core.scheduler.running) != 1]  # alone, it would count as the cause
        outcomes |= {update.request: update.outcome for update in core.step()}
    assert len(failures) > 5
    assert tokens_of(outcomes.values()) == tokens_of(expected)
    check_nothing_is_held(core)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_pools_that_exceed_the_hosts_memory_do_not_stop_a_fork():
    """Linux joins neighbouring mappings, and forks none that it accounts for and could not back."""
    quarter = psutil.virtual_memory().total // 4
    pools = [new_pool([KVShape(1, 128)], quarter // 1024, torch.float32, CPU) for _ in range(5)]
    mappings = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", SMAPS.read_text(), re.M | re.S)
    for [layer] in pools:
        [flags] = [f for a, b, f in mappings if int(a, 16) <= layer.data_ptr() < int(b, 16)]
        assert not {"ac", "sh"} & set(flags.split())  # neither accounted nor shared with a child


def test_each_layer_can_have_its_own_shape():
    shapes = [KVShape(8, 256), KVShape(2, 512)]
    pool = new_pool(shapes, 10, torch.bfloat16, torch.device("meta"))
    assert [layer.shape for layer in pool] == [(10, 2, 8, 256), (10, 2, 2, 512)]
    assert sum(layer.nbytes for layer in pool) == 10 * bytes_per_token(shapes, torch.bfloat16)
