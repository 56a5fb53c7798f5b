"""The work of a chaos run, and the audit of what became of it."""

from unittest import mock

import numpy as np
import torch

from dfastllm import DFastLLMConfig, DFastLLMEngine, SamplingParams
from dfastllm.broker import wire
from dfastllm.engine.models.model import Model
from tests.support.tiny import LLADA, chat

SMALL_BUDGET = 64
ROWS_PER_JOB = 10
_USUAL = {"mode": "standard", "max_tokens": 6, "block_length": 2, "temperature": 1.0}
_QUESTIONS = {f"q{n}": {"type": "choice", "choices": [*"abcd", f"{n}"]} for n in range(3)}
_LABELS = [f"{n:03b}" for n in range(8)]
_RANDOM = np.random.default_rng(0)
_WEIGHTS = _RANDOM.integers(1, 2**20, 4096)
_STATES = torch.tensor(_RANDOM.normal(size=(4093, 128)), dtype=torch.float32)


def hashed_states(model, token_ids, slots, metadata, read_rows, pool):
    """Stands in for the tiny model's layers, which would take most of a long run's time.

    Like theirs, each state depends on its position and on every token of its sequence.
    """
    owners, weights = metadata.queries.owner, _WEIGHTS[metadata.positions]
    sums = np.bincount(owners, (token_ids + 1) * weights).astype(np.int64)
    return _STATES[(sums[owners] + weights)[read_rows] % len(_STATES)]


def workload(count, rng):
    """Return `count` requests, some jobs and some updates, with an undisturbed run's texts.

    There are a few hundred distinct prompts, so that this run is quick. A tenth of them is too
    large for the small worker, and another tenth has a field that it does not know. A tenth asks
    questions, which take several rounds, or has labels, which take several passes.
    """
    unusual = {2: {"min_p": 0.05}, 3: {"n": 2}, 4: {"n": 2}}
    prompts = [chat(f"shuffle {rng.randrange(10**5, 10**6)}") for _ in range(min(count, 300))]
    prompts[1::10] = [chat(each[0]["content"].ljust(SMALL_BUDGET, "!")) for each in prompts[1::10]]
    fields = [_USUAL | {"seed": n} | unusual.get(n % 10, {}) for n in range(len(prompts))]
    for n in range(5, len(fields), 20):
        fields[n] = {"questions": _QUESTIONS}
    for n in range(15, len(fields), 20):
        fields[n] = {"one_of": _LABELS, "probabilities": True, "temperature": 0}
    with (
        mock.patch.object(Model, "hidden_states", hashed_states),
        DFastLLMEngine(DFastLLMConfig(model=LLADA, dtype="float32", threads=1)) as engine,
    ):
        outputs = engine.generate_batch(prompts, [SamplingParams(**each) for each in fields])
    kinds = [
        {"messages": prompt, "params": params, "expected": [c.text for c in output.outputs]}
        for prompt, params, output in zip(prompts, fields, outputs, strict=True)
    ]

    assert len({kind["expected"][0] for kind in kinds}) > len(kinds) / 2, "or mix-ups go unseen"

    def pick(*without):
        while (kind := rng.choice(kinds))["params"].keys() & without:
            pass
        return kind

    def job(name, rows):
        return {
            "name": name,
            "priority": rng.choice([5, 9]),
            "rows": [{"messages": r["messages"], "sampling_params": r["params"]} for r in rows],
            "expected": [row["expected"][0] for row in rows],
        }

    tasks = []
    for number in range(count):
        options = {"stream": rng.random() < 0.7, "abort": rng.random() < 0.03}
        options |= {"name": f"r{number}", "priority": rng.choice([0, 5, 5, 9])}
        tasks.append(pick() | options)
        if number % 100 == 50:
            tasks.append(job(f"j{number}", [pick("n") for _ in range(ROWS_PER_JOB)]))
        if number % 500 in (100, 300):
            rows = rng.sample([k for k in kinds if "n" not in k["params"]], 2 * ROWS_PER_JOB)
            first, num_kept = rows[:ROWS_PER_JOB], ROWS_PER_JOB // 2
            update = job(f"u{number}", rng.sample(rows[ROWS_PER_JOB - num_kept :], 3 * num_kept))
            update |= {"first_rows": job("", first)["rows"], "num_kept": num_kept}
            tasks.append(update | {"kill_after": (number % 500 == 300) * rng.uniform(0.1, 1.5)})
    return tasks


def audit_request(queue, task, seen, has_failed_over):
    """Yield what is wrong with a request's reply in Redis, or with what its caller saw."""
    name, expected, events = task["name"], task["expected"], queue.events(task["name"])
    if [e[b"type"] != b"chunk" for e in events] != [False] * (len(events) - 1) + [True]:
        yield "not exactly one terminal event, at the end"
        return
    if events[-1][b"type"] == b"failed":
        yield events[-1][b"message"].decode()
        return
    output, streamed = wire.decode_output(events[-1], name), [""] * len(expected)
    texts = [choice.text for choice in output.outputs]
    for delta in (wire.decode_delta(event[b"data"]) for event in events[:-1]):
        streamed[delta.index] += delta.new_text
    if output.aborted:
        is_right = task["abort"] and all(map(str.startswith, expected, texts))
        is_joined = all(map(str.startswith, texts, streamed))
    else:
        is_right, is_joined = texts == expected, len(events) == 1 or streamed == texts
    if not is_right:
        yield f"{texts}, and undisturbed {expected}"
    # An abort does not wait for the replica, so after a failover the request may have gone on.
    may_differ = task["abort"] and has_failed_over and seen
    is_seen = all(map(str.startswith, expected, seen)) if may_differ else seen == texts
    if not (is_joined and is_seen):
        yield f"{texts}, streamed as {streamed}, read as {seen}"


def audit_job(queue, task, seen, _):
    """Yield what is wrong with a job's results."""
    results = queue.redis.xrange(f"{queue.prefix}job:{task['name']}:results")
    ends = sorted(
        (int(e[b"row"]), e[b"type"] == b"completed" or b"original" in e) for _, e in results
    )
    if ends != [(number + 1, True) for number in range(len(task["rows"]))]:
        yield f"not exactly one result for each row, completed or a duplicate: {ends}"
    if seen != task["expected"]:
        yield f"read as {seen}, and undisturbed {task['expected']}"


def audit_update(queue, task, seen, _):
    """Yield what is wrong with an updated output."""
    if seen != task["expected"]:
        yield f"written as {seen}, and undisturbed {task['expected']}"


def audit_poison(queue, name):
    """Yield what is wrong with the end of a request that breaks every worker."""
    ends = [event.get(b"error") for event in queue.events(name) if event[b"type"] != b"chunk"]
    letters = [fields[b"id"].decode() for _, fields in queue.redis.xrange(f"{queue.prefix}dead")]
    if (ends, letters.count(name)) != ([b"GenerationError"], 1):
        yield f"ended as {ends}, with {letters.count(name)} dead letters"
