"""Ranks that run out of memory, die or freeze."""

import gc
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import psutil
import pytest
import torch

from dfastllm import DFastLLMError, EngineState, GenerationError, ModelLoadError
from dfastllm.engine.core import EngineCore
from dfastllm.engine.parallel import group
from dfastllm.engine.parallel.rank import RankError
from dfastllm.engine.runner import sampler
from tests.support import rank_faults
from tests.support.cores import add, tokens_of
from tests.support.ranks import (
    check_only_loopback,
    config_of,
    followers_of,
    forked_followers,
    is_gone,
    split_engine,
)
from tests.support.tiny import chat, greedy, slow
from tests.support.waiting import until

PROMPTS = [chat(f"copy {n}234") for n in range(6)]


@pytest.mark.parametrize("where", ["follower", "leader"])
def test_a_pass_that_one_rank_has_no_memory_for_is_split(llada, caplog, where):
    expected = tokens_of(llada.generate_batch(PROMPTS, greedy()))
    patch = rank_faults.lack_memory if where == "follower" else None
    with split_engine("tiny-llada", patch=patch, max_wait_time_ms=50) as engine:
        try:
            if where == "leader":
                rank_faults.lack_memory()
            assert tokens_of(engine.generate_batch(PROMPTS, greedy())) == expected
            assert f"rank {int(where == 'follower')} ran out of memory" in caplog.text
            assert "A pass now feeds at most" in caplog.text
            model, rows = engine._core.model, rank_faults.MOST_ROWS + 1
            with pytest.raises(RankError, match="ran out of memory"):
                model.logits(torch.zeros(rows, model.module.config.hidden_size))
            with pytest.raises(GenerationError, match="ran out of memory"):
                engine.generate("a" * rows, greedy())
            assert tokens_of([engine.generate(PROMPTS[0], greedy())]) == expected[:1]
        finally:
            mock.patch.stopall()


def test_ranks_listen_on_loopback_ignore_ctrl_c_and_end_together_when_one_dies(monkeypatch):
    with split_engine("tiny-llada", 4) as engine:
        followers = followers_of(engine._core.model)
        check_only_loopback(followers)
        for each in followers:
            each.send_signal(signal.SIGINT), each.send_signal(signal.SIGTERM)
        assert engine.generate(PROMPTS[1], greedy()).outputs[0].text == "1234"
        followers[1].kill()
        until(lambda: all(map(is_gone, followers)))
        health = engine.get_health()
        assert (health.state, health.error) == (EngineState.ERROR, "rank 2 died (status -9)")
        with pytest.raises(DFastLLMError, match="rank 2 died"):
            engine.generate(PROMPTS[1], greedy())


def test_what_ranks_unpickle_comes_by_sockets_that_have_no_address():
    with split_engine("tiny-llada") as engine:
        [member] = engine._core.model.leader.group._members
        with socket.socket(fileno=os.dup(member.calls.fileno())) as calls:
            ends = calls.getsockname(), calls.getpeername()
            assert (calls.family, ends) == (socket.AF_UNIX, ("", ""))


def test_a_frozen_rank_ends_its_group_and_fails_the_requests(monkeypatch):
    with split_engine("tiny-llada") as engine, ThreadPoolExecutor() as pool:
        [follower] = followers_of(engine._core.model)
        follower.suspend()
        answer = pool.submit(engine.generate, PROMPTS[0], slow())
        until(lambda: engine.get_stats().requests_running)
        monkeypatch.setattr(group, "_SILENCE_SECONDS", 0.3)
        with pytest.raises(GenerationError, match=r"engine stopped.*rank 1 has been silent"):
            answer.result()
        until(lambda: is_gone(follower))


def load_core(patch=None):
    with forked_followers(patch):
        return EngineCore.load(config_of("tiny-llada", tensor_parallel=2))


def test_nothing_is_committed_from_a_pass_during_which_a_rank_was_lost(monkeypatch):
    """On a GPU, the collectives have only been queued when the leader begins to wait."""
    core, fetch = load_core(), sampler._fetch

    def lose_a_rank(*arguments):
        followers_of(core.model)[0].kill()
        core.model.leader.group.ending.result()
        return fetch(*arguments)

    monkeypatch.setattr(sampler, "_fetch", lose_a_rank)
    add(core, PROMPTS[0], greedy())
    with pytest.raises(group.GroupError, match="rank 1 died"):
        core.step()
    assert (core.stats().forward_passes, core.stats().requests_failed) == (0, 0)


def test_ranks_end_with_a_model_that_is_dropped():
    [follower] = followers_of(load_core().model)
    gc.collect()
    assert is_gone(follower)


@pytest.mark.parametrize(
    ("patch", "cause"),
    [
        (rank_faults.lack_room_to_load, "tiny-llada: .*rank 1: it needs"),
        (rank_faults.die_loading, r"rank 1 died \(status -9\)"),
        (rank_faults.lose_the_fused_layers, "ranks 0 and 1 do not run the same kind of layers"),
    ],
)
def test_a_follower_that_cannot_load_stops_the_start_and_leaves_no_process(patch, cause):
    before = set(psutil.Process().children(recursive=True))
    with pytest.raises(ModelLoadError, match=cause):
        load_core(patch)
    new = set(psutil.Process().children(recursive=True)) - before
    assert all(each.ppid() == psutil.Process().pid for each in new)  # the server that forks them
