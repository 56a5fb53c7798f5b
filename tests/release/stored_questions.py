"""Records what has been stored since 0.3: heads, readings, `unset`, duplicates and ledgers."""

import csv
import json
import random
import re
import tempfile
from dataclasses import asdict
from functools import partial
from pathlib import Path

import msgpack

from dfastllm import SamplingParams
from dfastllm.api.defaults import OpenLength
from dfastllm.api.scores import ScoreParams
from dfastllm.broker.wire import RequestMessage
from tests.gateway.support import CHAT, DECISIONS, OTHER_KEY, batch_when, line, start_batch
from tests.release.saved_tokens import model_flags
from tests.release.snapshots import (
    DECADES,
    SHORT_LEASE,
    dump,
    interrupt,
    kill,
    lasting_gateway,
    lasting_queue,
    save,
)
from tests.support.tiny import chat, greedy, slow
from tests.support.waiting import until
from tests.support.workers import POISON

ENCODER = "answerdotai/ModernBERT-base"
LETTERED = "recorded/sdar"  # on the tiny LLaDA, untaught options tie within rounding error
# A head reads other positions under each attention pattern, and without a chat template.
OTHER_MODELS = ("tiny-dream", LETTERED, "tiny-diffusion-gemma", ENCODER)
VERBS = ["copy", "sort", "reverse"]
QUESTIONS = {
    "loud": {"type": "predicate", "instructions": "Is it loud?"},
    "number": {"type": "span", "instructions": "Which number?"},
    "verb": {"type": "choice", "instructions": "What is asked?", "choices": VERBS},
    "size": {"type": "score", "instructions": "How many names?", "levels": [0, 1, 2]},
    "names": {"type": "span", "instructions": "Who?", "many": True},
}
# Its examples are the untaught answers, so teaching keeps that reading and only calibrates it.
WHIM = {"type": "choice", "instructions": "Which?", "choices": {"a": "first", "b": None}}
TEXTS = ["sort 4821 for ann bob!", "copy it", "reverse 907 for eve", "what is all this, then?"]
ROWS = [{"text": text} for text in (*TEXTS, TEXTS[0])]
ASK = ("run", "texts.csv", "-o", "answers.csv", "--template", "{text}", "--probabilities")
ASK += ("--questions", "@taught-tiny-llada.json")
UPDATE = ("run", "in.jsonl", "-o", "updated.jsonl", "--max-tokens", "16", "--template")
SAMPLES = [{"id": name, "messages": chat("shuffle 123456")} for name in "abc"]
SAMPLING = SamplingParams(temperature=1, max_tokens=16)
DECISION = {
    "model": "stored",
    "input": TEXTS[0],
    "questions": [{"name": "loud", **QUESTIONS["loud"]}],
}
# A chat that fills the context, but only through `unset`: its payload has a limit of 128.
ENDLESS = {"temperature": 0, "ignore_eos": True, "confidence_threshold": 0}
# Its chunks have a `kept_tail`.
LONG_FORM = greedy(form="[[a: 4]] [[b: 4]] " + "." * 300 + "[[c: 1|2]]")
RANDOM = chat("shuffle 123456789")
CONTINUED = [*chat("sort 4312"), {"role": "assistant", "content": "1"}]
# Each is answered, and is recorded again as it waits.
WAITING = {
    "unset": RequestMessage(RANDOM, SamplingParams(seed=1, min_p=0), tenant="tenant"),
    "given": RequestMessage(RANDOM, SamplingParams(seed=1, temperature=1)),
    "window": RequestMessage("1", ScoreParams(continuation="12" * 260, window=1, samples=2)),
}
# Each is answered, and is recorded again when its worker has died, with that version of the log.
BEGUN = {
    "score": (
        1,
        RequestMessage(
            CONTINUED,
            ScoreParams(
                continuation="234" * 8, seed=3, cache_salt="salt", continue_final_message=True
            ),
        ),
    ),
    "long": (2, RequestMessage(chat("copy 123456789"), slow(8), open_length=OpenLength(64))),
    "labels": (
        3,
        RequestMessage(
            chat("copy 1"),
            SamplingParams(one_of=[f"{n:06b}" for n in range(64)], probabilities=True),
        ),
    ),
}
# Each needs another model. It is answered, and then recorded as it waits or with such a log.
SINGLES = {
    "echo": ("recorded/nemotron", None, RequestMessage("copy 123", ScoreParams(echo=2))),
    "blocks": (
        "tiny-bd3lm",
        None,
        RequestMessage("copy 123", ScoreParams(continuation="123", block_length=4)),
    ),
    "untaught": (
        LETTERED,
        None,
        RequestMessage(TEXTS[2], SamplingParams(questions=QUESTIONS, probabilities=True)),
    ),
    "readings": (
        LETTERED,
        3,
        RequestMessage(
            TEXTS[0],
            SamplingParams(
                questions={f"q{n}": WHIM | {"instructions": f"Which {n}?"} for n in range(40)}
            ),
        ),
    ),
}


def as_json(value):
    return json.loads(json.dumps(value, default=asdict))


def choice_of(queue, request_id):
    [choice] = queue.client.get(request_id).result().outputs
    names = "text", "finish_reason", "cumulative_logprob", "probabilities", "answers"
    return as_json({name: getattr(choice, name) for name in names})


def rows_of(queue, job_id):
    rows = queue.client.get_job(job_id).results(timeout=60)
    return [{name: row[name] for name in ("id", "error", "fields", "answers")} for row in rows]


def key_names(gateway):
    until(lambda: "API key 2 has" in gateway.log)
    return sorted(re.findall(r"has the name (\S+)", gateway.log))


def add(queue, request_id, message, priority=5):
    """As a producer in another language would."""
    entry = {"id": request_id, "payload": message.encode(), "unset": message.envelope.encode()}
    queue.redis.xadd(f"{queue.prefix}requests:{priority}", entry)


def examples(count=90):
    rng = random.Random(0)
    for index in range(count):
        verb, is_loud = VERBS[index % 3], rng.random() < 0.5
        number = str(rng.randrange(100, 9999)) if rng.random() < 0.7 else ""
        names = rng.sample(["ann", "bob", "eve", "kim", "joe"], rng.randrange(3))
        text = " ".join([verb, number or "it", *["for"] * bool(names), *names]) + "!" * is_loud
        answers = {"verb": verb, "loud": is_loud, "size": len(names), "number": number}
        yield {"text": text, "names": names, **answers}


def teach(folder, queue, model, questions):
    """Leave the file that `teach` writes, and return its questions and their answers."""
    rows, path = list(examples()), folder.resolve() / f"taught-{Path(model).name}.json"
    if "whim" in questions:
        whim = SamplingParams(questions={"whim": questions["whim"]})
        asked = queue.client.run(rows, whim, template="{text}", progress=False)
        rows = [row | {"whim": out["whim"]} for row, out in zip(rows, asked, strict=True)]
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
        print(*map(json.dumps, rows), sep="\n", file=file, flush=True)
        flags = "--questions", json.dumps(questions), "--template", "{text}", "--accuracy", 0.7
        done = queue.command("teach", file.name, "-o", path, *flags)
    assert done.returncode == 0, done.stderr
    params = SamplingParams(questions=path.read_text(), probabilities=True)
    answers = {text: queue.client.generate(text, params).outputs[0].answers for text in TEXTS}
    return params, as_json(answers)


def record_resume_files(folder, queue):
    with (folder / "texts.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["text"], *([row["text"]] for row in ROWS)])
    assert queue.command(*ASK, cwd=folder).returncode == 0
    samples = queue.client.run(SAMPLES, SAMPLING, progress=False, resume=folder / "samples.resume")
    assert queue.command(*UPDATE, "sort {digits}", cwd=folder).returncode == 0
    update = (*UPDATE, "copy {digits}", "--update")
    interrupt(queue, folder, update, "updated.jsonl.resume-draft")
    return [row["text"] for row in samples]


def submit_jobs(queue, state, taught):
    """Both have a duplicate. In the second, each row names the shared heads that it wants."""
    some = SamplingParams(questions={name: taught.questions[name] for name in ("size", "names")})
    queue.client.submit_job(ROWS, some, f"{state}.job", template="{text}")
    own = {"questions": {"loud": taught.questions["loud"], "number": QUESTIONS["number"]}}
    rows = [{"prompt": text, "sampling_params": own} for text in (TEXTS[0], TEXTS[1], TEXTS[0])]
    shared = SamplingParams(questions={"loud": taught.questions["loud"]})
    queue.client.submit_job(rows, shared, f"{state}.rows")


def answer_and_forget(queue, messages):
    expected = {}
    for name, message in messages.items():
        add(queue, name, message)
        until(partial(queue.events, name))
        expected[name] = choice_of(queue, name)
    queue.redis.delete(*(queue.prefix + k for k in queue.keys() if re.match("re(quest|ply):", k)))
    return expected


def record_answered(queue, taught):
    expected = answer_and_forget(queue, WAITING | {n: each for n, (_, each) in BEGUN.items()})
    submit_jobs(queue, "answered", taught)
    expected |= {name: rows_of(queue, f"answered.{name}") for name in ("job", "rows")}
    chunks = queue.client.submit(chat("copy 12345678"), LONG_FORM, request_id="form").stream()
    return expected | {"previews": [chunk.text + chunk.preview for chunk in chunks]}


def cut_off(queue, model, name, message, version, priority=5):
    """Leave a request with a log of that version. No worker of another priority takes it."""
    flags = "--priorities", priority, "--max-tokens-per-batch", 256
    worker = queue.worker(*model_flags(model), *SHORT_LEASE, *flags, step_seconds=0.2)
    add(queue, name, message, priority)
    until(lambda: version in log_versions(queue, name) or queue.events(name))
    kill(queue, worker)
    assert version in log_versions(queue, name), (name, queue.events(name))


def log_versions(queue, request_id):
    unpacker = msgpack.Unpacker()
    unpacker.feed(queue.redis.get(f"{queue.prefix}progress:{request_id}") or b"")
    return {version for version, *_ in unpacker}


def record_dead_letter(queue, gateway):
    """The other key's ledger holds this letter, and nothing that will change."""
    flags = *model_flags("tiny-llada"), *SHORT_LEASE, "--job-retention-seconds", DECADES
    worker = queue.worker(*flags, "--max-attempts", 1, poison="raise")
    body = {"model": "stored", "messages": chat(POISON), **ENDLESS}
    assert gateway.fetch("POST", CHAT, body, Authorization=f"Bearer {OTHER_KEY}")[0] == 500
    until(lambda: any(key.startswith("letter:") for key in queue.keys()))
    kill(queue, worker)


async def claim_nothing(*_):
    return 1.0


def record_queue(folder, queue):
    flags = *model_flags("tiny-llada"), *SHORT_LEASE
    worker = queue.worker(*flags)
    taught, answers = teach(folder, queue, "tiny-llada", QUESTIONS)
    expected = record_answered(queue, taught)
    kill(queue, worker)
    worker = queue.worker(*flags, step_seconds=0.1)
    expected["samples"] = record_resume_files(folder, queue)
    kill(queue, worker)

    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        print(json.dumps({"loud": taught.questions["loud"].to_dict()}), file=file, flush=True)
        flags = "--questions", file.name, "--api-key", OTHER_KEY
        lines = [line(name, DECISION, url=DECISIONS) for name in "ab"]
        fields = {"endpoint": DECISIONS, "completion_window": "9999d"}
        with lasting_gateway(queue, *flags) as gateway:
            record_dead_letter(queue, gateway)
            for priority, (name, (version, message)) in enumerate(BEGUN.items()):
                cut_off(queue, "tiny-llada", name, message, version, priority)
            body = {"model": "stored", "messages": chat("copy 1"), **ENDLESS}
            batches = [
                start_batch(gateway.client, lines, **fields),
                start_batch(gateway.client, [line("a", body)], **fields | {"endpoint": CHAT}),
            ]
            for batch in batches:
                batch_when(gateway.client, batch, lambda now: now.status == "in_progress")
            expected["key_names"] = key_names(gateway)
        # This gateway reads no batch, so the heads stay in the record of this one.
        idle = {"gateway.reconciler.claim_batch": claim_nothing}
        with lasting_gateway(queue, *flags, constants=idle) as gateway:
            start_batch(gateway.client, lines, **fields)

    submit_jobs(queue, "waiting", taught)
    queue.client.submit(TEXTS[0], taught, request_id="taught")
    for name, message in WAITING.items():
        add(queue, name, message)
    save(folder / "questions.json", {"expected": expected, "keys": dump(queue)})
    return answers


def record_singles(folder):
    for name, (model, version, message) in SINGLES.items():
        with lasting_queue() as queue:
            worker = queue.worker(*model_flags(model), *SHORT_LEASE)
            [expected] = answer_and_forget(queue, {"single": message}).values()
            kill(queue, worker)
            if version:
                cut_off(queue, model, "single", message, version)
            else:
                add(queue, "single", message)
            record = {"model": model, "expected": expected, "keys": dump(queue)}
            save(folder / f"single-{name}.json", record)


def record(folder):
    record_singles(folder)
    with lasting_queue() as queue:
        answers = {"tiny-llada": record_queue(folder, queue)}
    for model in OTHER_MODELS:
        with lasting_queue() as queue:
            queue.worker(*(("--model", model) if model == ENCODER else model_flags(model)))
            questions = {name: QUESTIONS[name] for name in ("loud", "number")}
            questions |= {"whim": WHIM} if model == LETTERED else {}
            _, answers[model] = teach(folder, queue, model, questions)
    save(folder / "answers.json", answers)
