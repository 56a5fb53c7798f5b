import json
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from dfastllm import GenerationError
from dfastllm.api.progress import Commit, StepRecord
from dfastllm.broker import wire
from tests.support.checkpoints import copy_checkpoint
from tests.support.jobs import distinct
from tests.support.scraping import scrape
from tests.support.tiny import FIXTURES, chat, greedy, slow
from tests.support.waiting import free_port, until
from tests.support.workers import POISON

SHORT_LEASE = ("--lease-seconds", 1)
PROMPT = chat("repeat 123 x30")


def terminal_events(queue, handle):
    return [event for event in queue.events(handle.request_id) if event[b"type"] != b"chunk"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_killed_workers_stream_goes_on_without_a_seam(queue, llada, dtype):
    first = queue.worker(*SHORT_LEASE, step_seconds=0.03)
    params = slow(40, temperature=1.0, seed=5, logprobs=1)
    handle = queue.client.submit(PROMPT, params)
    until(lambda: queue.saved_steps(handle.request_id) >= 11)
    first.kill()
    queue.worker("--dtype", dtype)
    chunks, output = list(handle.stream()), handle.result()
    assert "".join(chunk.new_text for chunk in chunks) == output.outputs[0].text
    assert [token for chunk in chunks for token in chunk.token_ids] == output.outputs[0].token_ids
    assert (
        output.metrics.attempts,
        output.metrics.forward_passes,
        len(output.outputs[0].logprobs),
    ) == (2, 40, 40)
    if dtype == "float32":
        assert output.outputs[0].token_ids == llada.generate(PROMPT, params).outputs[0].token_ids
    assert queue.leaks() == set()


def test_a_cut_inside_a_character_leaves_no_seam(queue, tmp_path):
    folder = copy_checkpoint("tiny-llada", tmp_path / "bytes")
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    for symbol, byte in zip("ABCD", "😀".encode(), strict=True):
        vocab[f"<0x{byte:02X}>"] = vocab.pop(symbol)
    tokenizer["decoder"] = {
        "type": "Sequence",
        "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}],
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))

    first = queue.worker("--model", folder, *SHORT_LEASE, step_seconds=0.3)
    handle = queue.client.submit("a", greedy(regex="[😀😁]{2}", max_parallel_tokens=1))
    next(handle.stream())
    first.kill()
    assert queue.saved_steps(handle.request_id) == 1  # a character, and the next one's first bytes
    queue.worker("--model", folder)
    assert "".join(chunk.new_text for chunk in handle.stream()) == "😀😀"


def test_an_unstreamed_request_is_saved_each_block(queue):
    first = queue.worker(*SHORT_LEASE, step_seconds=0.03)
    handle = queue.client.submit(PROMPT, slow(40, temperature=1.0), stream=False)
    until(lambda: queue.saved_steps(handle.request_id) >= 16)
    first.kill()
    saved = queue.saved_steps(handle.request_id)
    second = queue.worker("--metrics-port", port := free_port())
    assert handle.result().metrics.attempts == 2
    assert saved in range(16, 40)
    assert scrape(port)["dfastllm_step_duration_seconds_count"] == 40 - saved
    assert "attempt 2" in until(lambda: "completed" in second.log and second.log)


def test_a_killed_workers_score_keeps_its_finished_passes(queue, llada):
    first = queue.worker(*SHORT_LEASE, step_seconds=0.03)
    asked = PROMPT, ["123" * 6]
    before = llada.get_stats().forward_passes
    [expected] = llada.score(*asked, samples=200)
    passes = llada.get_stats().forward_passes - before
    with ThreadPoolExecutor() as pool:
        result = pool.submit(queue.client.score, *asked, samples=200, timeout=60)
        [key] = until(lambda: queue.redis.keys(f"{queue.prefix}request:*"))
        request_id = key.decode().rpartition(":")[2]
        until(lambda: queue.saved_steps(request_id) >= 16)
        first.kill()
        saved = queue.saved_steps(request_id)
        queue.worker("--metrics-port", port := free_port())
        [score] = result.result()
    assert score.logprob == pytest.approx(expected.logprob, rel=1e-4)
    assert score.is_greedy == expected.is_greedy
    assert 0 < scrape(port)["dfastllm_step_duration_seconds_count"] == passes - saved


def test_aborting_between_workers_keeps_the_text_so_far(queue):
    worker = queue.worker(*SHORT_LEASE, step_seconds=0.03)
    handle = queue.client.submit(PROMPT, slow(40))
    until(lambda: queue.saved_steps(handle.request_id) >= 9)
    worker.kill()
    handle.abort()
    [choice] = handle.result().outputs
    assert (choice.finish_reason, len(choice.text) >= 8) == ("abort", True)
    assert "".join(chunk.new_text for chunk in handle.stream()) == choice.text


def test_a_worker_that_wakes_after_its_lease_writes_nothing_and_carries_on(queue):
    frozen = queue.worker(*SHORT_LEASE, step_seconds=0.02)
    handle = queue.client.submit(PROMPT, slow(60))
    next(handle.stream())
    frozen.send(signal.SIGSTOP)
    heir = queue.worker(step_seconds=0.05)
    until(
        lambda: queue.redis.hget(f"{queue.prefix}request:{handle.request_id}", "attempts") == b"2"
    )
    frozen.send(signal.SIGCONT)
    chunks = list(handle.stream())
    assert [token for chunk in chunks for token in chunk.token_ids] == handle.result().outputs[
        0
    ].token_ids
    assert len(terminal_events(queue, handle)) == 1
    assert f"{handle.request_id} lost its lease" in frozen.log
    heir.kill()
    assert queue.client.generate(chat("copy 123"), greedy()).outputs[0].text == "123"


def test_a_step_that_is_slower_than_the_lease_keeps_it(queue):
    for _ in range(2):
        queue.worker(*SHORT_LEASE, step_seconds=2.5)
    assert queue.client.generate("a", slow(1)).metrics.attempts == 1


def test_a_hung_step_ends_its_process_and_another_takes_over(queue):
    hung = queue.worker(*SHORT_LEASE, "--step-timeout", 1, poison="hang")
    handle = queue.client.submit(chat(POISON), greedy())
    assert hung.wait() == 1
    assert "--step-timeout" in hung.log
    queue.worker()
    assert (handle.result().outputs[0].text, handle.result().metrics.attempts) == ("666", 2)


def test_rows_that_outlast_many_leases_keep_them_and_all_hear_of_a_bare_abort(queue):
    job = queue.client.submit_job(distinct(6), slow(400, block_length=400))
    queue.worker("--lease-seconds", 2, step_seconds=0.05)
    leases = f"{queue.prefix}leases:7"
    until(lambda: queue.redis.zcard(leases) == 6)

    def first_expiry():
        return queue.redis.zrange(leases, 0, 0, withscores=True)[0][1]

    granted = first_expiry()
    until(lambda: first_expiry() > granted + 2000)
    states = [f"{queue.prefix}request:{job.job_id}:{row}" for row in range(1, 7)]
    assert {queue.redis.hget(state, "attempts") for state in states} == {b"1"}
    queue.redis.set(f"{queue.prefix}abort:{job.job_id}", 1)
    assert [row["finish_reason"] for row in job.results()] == ["abort"] * 6


def hang_in_the_tokenizer():
    from dfastllm_worker.attempt import Attempt

    Attempt.prepare = lambda *_: time.sleep(3600)


def test_a_hung_preparation_ends_its_process_and_one_attempt_means_one(queue):
    hung = queue.worker(*SHORT_LEASE, "--step-timeout", 1, patch=hang_in_the_tokenizer)
    handle = queue.client.submit("a")
    assert (hung.wait(20), "preparing a request has run" in hung.log) == (1, True)
    queue.worker("--max-attempts", 1)
    with pytest.raises(GenerationError, match="given up after 1 attempt"):
        handle.result()


@pytest.mark.parametrize(("poison", "cause"), [("kill", "died"), ("raise", "a poisoned pass")])
def test_only_the_poisoned_request_goes_to_dead(queue, poison, cause):
    prompts = [chat(f"copy {n}") for n in range(660, 672)]
    handles = queue.client.submit_batch(prompts, greedy())
    culprit = handles.pop(6)
    while queue.redis.xlen(f"{queue.prefix}requests:5"):
        worker = queue.worker(*SHORT_LEASE, poison=poison, wait=False)
        until(
            lambda w=worker: (
                not (w.process.is_alive() and queue.redis.xlen(f"{queue.prefix}requests:5"))
            )
        )
    with pytest.raises(GenerationError, match=f"given up after 3 attempts.*{cause}"):
        culprit.result()
    assert [h.result().outputs[0].text for h in handles] == [
        str(n) for n in range(660, 672) if n != 666
    ]
    assert {h.result().metrics.attempts for h in handles} == {3 if poison == "kill" else 1}

    worker.kill()
    [letter] = map(json.loads, queue.command("dead", "--json").stdout.splitlines())
    assert (letter["id"], cause in letter["reason"]) == (culprit.request_id, True)
    if poison == "kill":
        new_id = queue.command("dead", "retry").stdout.strip()
        queue.worker()
        assert queue.client.get(new_id).result().outputs[0].text == "666"
    else:
        assert queue.command("dead", "purge", culprit.request_id).returncode == 0
    assert (queue.command("dead").stdout, queue.leaks()) == ("", set())


def test_a_dead_row_can_be_retried_within_its_job(queue):
    worker = queue.worker(poison="raise")
    job = queue.client.submit_job([{"messages": chat(POISON)}], greedy())
    assert "given up" in next(job.results())["error"]["message"]
    worker.kill()
    assert queue.command("dead", "retry").stdout == f"{job.job_id}:1\n"
    queue.worker()
    assert next(job.results())["text"] == "666"


def test_an_urgent_request_takes_the_place_of_a_less_urgent_one_at_no_cost(queue, llada):
    queue.worker("--max-batch-size", 1, step_seconds=0.03)
    params = slow(80, temperature=1.0, seed=1)
    low = queue.client.submit(PROMPT, params, priority=8)
    backlog = queue.client.submit_job(distinct(50), slow(400), priority=9)
    next(low.stream())
    assert queue.client.generate(chat("copy 123"), greedy(), priority=0).outputs[0].text == "123"
    assert not terminal_events(queue, low)
    output = low.result()
    assert (output.metrics.attempts, output.metrics.forward_passes) == (1, 80)
    assert output.outputs[0].token_ids == llada.generate(PROMPT, params).outputs[0].token_ids
    assert "".join(chunk.new_text for chunk in low.stream()) == output.outputs[0].text
    assert backlog.status().completed == 0


def test_under_a_steady_urgent_flow_the_least_urgent_still_moves(queue):
    queue.worker("--max-batch-size", 2, "--starvation-seconds", 1, step_seconds=0.02)
    done = threading.Event()

    def flood():
        while not done.is_set():
            queue.client.generate("a", slow(4), priority=0)

    with ThreadPoolExecutor(8) as pool:
        floods = [pool.submit(flood) for _ in range(8)]
        try:
            until(lambda: queue.redis.xlen(f"{queue.prefix}requests:0") >= 7)
            output = queue.client.generate("a", slow(8), priority=9, timeout=30)
        finally:
            done.set()
    assert all(each.exception() is None for each in floods)
    assert output.metrics.total_seconds >= 1


def test_saved_tokens_are_never_continued_by_another_model(queue):
    first = queue.worker(*SHORT_LEASE, step_seconds=0.03)
    streamed, quiet = (queue.client.submit(PROMPT, slow(60), stream=s) for s in (True, False))
    until(lambda: queue.saved_steps(quiet.request_id))
    first.kill()
    until(lambda: "workers" not in queue.keys())
    queue.worker("--model", FIXTURES / "tiny-bd3lm")
    with pytest.raises(GenerationError, match="changed its model"):
        streamed.result()
    fresh = queue.client.generate(PROMPT, slow(60))
    assert quiet.result().outputs[0].token_ids == fresh.outputs[0].token_ids


def test_a_request_without_a_seed_draws_the_same_numbers_in_every_attempt(queue):
    first = queue.worker(*SHORT_LEASE, step_seconds=0.03)
    handle = queue.client.submit(chat("shuffle 12345678"), slow(60, temperature=3.0))
    until(lambda: queue.saved_steps(handle.request_id) >= 8)
    first.kill()
    progress = f"{queue.prefix}progress:{handle.request_id}"
    records = wire.decode_progress(queue.redis.getdel(progress))  # so that it starts over
    queue.worker()
    drawn = [token for record in records for token in record.token_ids]
    assert handle.result().outputs[0].token_ids[: len(drawn)] == drawn


def run_out_of_memory_above_three():
    import torch

    from dfastllm.engine.runner.executor import Executor

    real_run = Executor.launch

    def run(self, batch):
        if len(batch.attention.key_lengths) > 3:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return real_run(self, batch)

    Executor.launch = run


def test_a_worker_that_runs_out_of_memory_goes_on_at_no_cost_in_attempts(queue):
    numbers = [str(n) for n in range(1000, 1040)]
    handles = queue.client.submit_batch([chat(f"copy {n}") for n in numbers], greedy())
    worker = queue.worker(patch=run_out_of_memory_above_three)
    outputs = [handle.result() for handle in handles]
    assert [output.outputs[0].text for output in outputs] == numbers
    assert {output.metrics.attempts for output in outputs} == {1}
    assert "memory" in worker.log


def log_each_pass():
    import gc
    import sys

    from dfastllm.engine.runner.executor import Executor

    real_launch = Executor.launch
    gc.unfreeze()  # so that only the worker's own freezing counts

    def launch(self, batch):
        self.is_async = True  # as on a GPU
        is_tuned = gc.get_freeze_count() > 0 and gc.get_threshold()[0] >= 100_000
        print(f"pass of {len(batch.attention.key_lengths)}, tuned: {is_tuned}", file=sys.stderr)
        return real_launch(self, batch)

    Executor.launch = launch


def test_a_worker_fills_its_batch_with_rows_that_share_a_prefix_and_may_grow(queue):
    rows = [{"prompt": [7] * 128 + [row] * 8} for row in range(24)]
    job = queue.client.submit_job(rows, greedy(max_tokens=300, block_length=8, stop=list("0123")))
    flags = ["--model", FIXTURES / "tiny-bd3lm", "--max-tokens-per-batch", 2200]
    worker = queue.worker(*flags, patch=log_each_pass, step_seconds=0.02)

    def largest_pass():
        return max(map(int, re.findall(r"pass of (\d+), tuned: True", worker.log)), default=0)

    until(lambda: largest_pass() >= 20 or job.status().finished)
    job.abort()
    assert (largest_pass() >= 20, job.status().failed) == (True, 0), "five would fit in full"


def test_streams_that_outgrow_the_cache_give_way_and_end_with_no_seam(queue, engines):
    params = slow(200, temperature=1.0, seed=3, max_parallel_tokens=4, steps=50)
    prompts = [chat(f"shuffle {number}") for number in range(1230, 1236)]
    handles = [queue.client.submit(prompt, params, stream=True) for prompt in prompts]
    flags = ["--model", FIXTURES / "tiny-bd3lm", "--max-tokens-per-batch", 600]
    worker = queue.worker(*flags, patch=log_each_pass)
    expected = engines("tiny-bd3lm").generate_batch(prompts, params)
    for handle, alone in zip(handles, expected, strict=True):
        streamed = [token for chunk in handle.stream() for token in chunk.token_ids]
        assert streamed == handle.result().outputs[0].token_ids == alone.outputs[0].token_ids
        assert handle.result().metrics.attempts == 1
    assert 1 <= worker.log.count("released") <= 12


def test_a_worker_that_is_short_of_tokens_claims_most_rows_once(queue):
    job = queue.client.submit_job([{"prompt": [row] * 8} for row in range(60)], slow(16))
    worker = queue.worker("--max-tokens-per-batch", 240, "--log-level", "debug", step_seconds=0.01)
    assert len(list(job.results(timeout=120))) == 60
    assert worker.log.count("released") <= 32, "only the first claim is made blind"


def test_a_killed_workers_form_goes_on_without_a_seam(queue, llada):
    first = queue.worker(*SHORT_LEASE, step_seconds=0.05)
    form = "[[a: 1|2]][[b: 4]]-[[c: 30]]|[[d: x|y]]"
    params = slow(form=form, temperature=1.0, seed=5, probabilities=True)
    handle = queue.client.submit(PROMPT, params)
    until(lambda: queue.saved_steps(handle.request_id) >= 6)
    first.kill()
    queue.worker()
    chunks, output = list(handle.stream()), handle.result()
    [choice], [expected] = output.outputs, llada.generate(PROMPT, params).outputs
    assert "".join(chunk.new_text for chunk in chunks) == choice.text == expected.text
    assert choice.blanks["d"].probabilities == pytest.approx(
        expected.blanks["d"].probabilities, abs=1e-4
    )
    assert output.metrics.attempts == 2 and queue.leaks() == set()


def test_a_form_that_is_aborted_between_workers_keeps_its_text(queue):
    worker = queue.worker("--drain-seconds", 0, step_seconds=0.05)
    handle = queue.client.submit(PROMPT, slow(form="A[[a: x|y]]B[[b: 90]]"))
    until(lambda: queue.saved_steps(handle.request_id))
    worker.send(signal.SIGTERM)
    worker.wait()
    handle.abort()
    [choice] = handle.result().outputs
    assert choice.text in ("AxB", "AyB") and choice.finish_reason == "abort"


def test_a_label_that_release_0_1_began_is_finished_as_it_was_typed(queue):
    labels = [" 1.2|3", " 1(x"]
    handle = queue.client.submit(chat("copy 1"), greedy(one_of=labels))
    stuck = queue.worker(*SHORT_LEASE, "--log-level", "debug", step_seconds=60)
    until(lambda: "claimed" in stuck.log)
    stuck.kill()
    begun = StepRecord(0, (Commit(0, 0, -0.1), Commit(1, 17, -0.1)), " 1", (0, 17))
    queue.redis.set(f"{queue.prefix}progress:{handle.request_id}", wire.encode_progress([begun]))
    queue.redis.hset(f"{queue.prefix}request:{handle.request_id}", "seq", 1)
    queue.worker()
    [choice] = handle.result().outputs
    assert choice.text in labels and choice.token_ids[:2] == [0, 17]
