"""Questions at the gateway, answered by real models for the real clients."""

import json
import shutil
import subprocess
import sys

import openai
import pytest
import typesafe_sdk

from dfastllm import SamplingParams
from dfastllm.engine.models.checkpoint import Checkpoint
from tests.gateway.support import (
    CHAT,
    DECISIONS,
    KEY,
    GatewayProcess,
    ended,
    line,
    lines_of,
    refused,
    start_batch,
    text_of,
    typesafe,
)
from tests.support.checkpoints import random_checkpoint
from tests.support.jobs import read_rows, write_rows
from tests.support.queues import Queue
from tests.support.tiny import LLADA, chat

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "I was charged twice. Fix it today!"
OURS = {
    "urgent": {"type": "predicate", "instructions": "Is it urgent?"},
    "team": {
        "type": "choice",
        "instructions": "Which team?",
        "choices": {"billing": "Payments", "true": None, "sales": None},
    },
    "anger": {"type": "score", "instructions": "How angry?", "levels": ["calm", "cross", "mad"]},
}
CHOICES = [{"value": "billing", "description": "Payments"}, {"value": True}, {"value": "sales"}]
OPENAIS = [
    OURS["urgent"],
    OURS["team"] | {"name": "team", "choices": CHOICES},
    OURS["anger"] | {"name": "anger", "levels": [{"label": n} for n in OURS["anger"]["levels"]]},
]
TYPESAFES = {
    "urgent": {"type": "noul", "instructions": "Is it urgent?"},
    "team": {"type": "choice", "instructions": "Which team?", "criteria": OURS["team"]["choices"]},
    "anger": {"type": "score", "instructions": "How angry?", "criteria": OURS["anger"]["levels"]},
}
BODY = {"model": LLADA, "input": TEXT, "questions": OPENAIS}


def close(value):
    return pytest.approx(value, abs=1e-4)


def ask_directly(queue, questions, text=TEXT):
    return queue.client.generate(text, SamplingParams(questions=questions)).outputs[0].answers


@pytest.fixture(scope="module")
def direct(queues):
    return ask_directly(queues[0], OURS)


def check_decision(body, direct):
    urgent, team, anger = body["answers"]
    probability = close(direct["urgent"].probabilities["true"])
    assert urgent == {"type": "predicate", "name": None, "probability": probability}
    values, shares = ["billing", True, "sales"], list(direct["team"].probabilities.values())
    assert team == {
        "type": "choice",
        "name": "team",
        "choice": values[shares.index(max(shares))],
        "confidence": close(max(shares)),
        "probabilities": [
            {"value": v, "probability": close(p)} for v, p in zip(values, shares, strict=True)
        ],
    }
    levels = enumerate(direct["anger"].probabilities.items())
    assert anger == {
        "type": "score",
        "name": "anger",
        "score": close(direct["anger"].score),
        "confidence": close(direct["anger"].confidence),
        "probabilities": [
            {"value": n, "label": s, "probability": close(p)} for n, (s, p) in levels
        ],
    }
    usage = body["usage"]
    assert (body["model"], usage["output_tokens"]) == (LLADA, 0)
    assert usage["total_tokens"] == usage["input_tokens"] > 0


def test_openais_client_gets_the_engines_answers(client, direct):
    check_decision(client.decisions.create(**BODY).to_dict(), direct)


def test_typesafes_client_gets_the_engines_answers(gateway, direct):
    with typesafe(gateway) as client:
        reply = client.system_one(state=TEXT, questions=TYPESAFES)
    assert (reply.model, reply.usage.output_tokens, len(reply.request_id)) == (LLADA, 0, 32)
    assert reply.nouls["urgent"].noul == close(direct["urgent"].probabilities["true"])
    team, anger = reply.choices["team"], reply.scores["anger"]
    assert team.probabilities == close(direct["team"].probabilities)
    assert team.choice == direct["team"].value
    assert team.confidence == close((direct["team"].confidence - 1 / 3) / (2 / 3))
    assert anger.legend == {0: "calm", 1: "cross", 2: "mad"}
    assert list(anger.probabilities.values()) == close([*direct["anger"].probabilities.values()])
    assert anger.score == close(direct["anger"].score)


def test_questions_are_a_parameter_of_every_route_that_generates(client, direct):
    fields = {"model": LLADA, "extra_body": {"questions": OURS}}
    chunks = list(client.chat.completions.create(messages=chat(TEXT), stream=True, **fields))
    events = list(client.responses.create(input=TEXT, stream=True, **fields))
    holders = [
        client.chat.completions.create(messages=chat(TEXT), **fields).choices[0],
        chunks[-1].choices[0],
        client.completions.create(prompt=["Hi", TEXT], **fields).choices[1],
        client.completions.create(prompt=TEXT, echo=True, **fields).choices[0],
        client.responses.create(input=TEXT, **fields),
        events[-1].response,
    ]
    for holder in holders:
        shares = {name: each["probabilities"] for name, each in holder.answers.items()}
        assert shares == {name: close(each.probabilities) for name, each in direct.items()}
    assert json.loads(text_of(chunks)) == {name: each.value for name, each in direct.items()}


def test_a_retry_gets_the_same_decision_and_other_questions_are_refused(client):
    headers = {"extra_headers": {"Idempotency-Key": "decide"}}
    first, again = (client.decisions.create(**BODY, **headers) for _ in range(2))
    assert first == again
    fewer = BODY | {"questions": OPENAIS[:2]}
    refused(openai.BadRequestError, client.decisions.create, **fewer, **headers)


def test_a_text_that_is_too_long_is_refused_on_both_routes(gateway, client):
    text = "12 " * 50_000
    error = refused(openai.BadRequestError, client.decisions.create, **BODY | {"input": text})
    assert "prompt is too long" in error.message
    with typesafe(gateway) as other:
        kind = typesafe_sdk.TypeSafeUnprocessableEntityError
        error = refused(kind, other.system_one, state=text, questions=TYPESAFES)
    assert error.body["detail"][0]["loc"] == ["body", "state"]


def test_decisions_run_in_a_batch_and_in_a_commands_file(client, quick, direct, tmp_path):
    lines = [line("a", BODY, url=DECISIONS), line("b", BODY | {"questions": []}, url=DECISIONS)]
    batch = ended(client, start_batch(client, lines, endpoint=DECISIONS))
    at_gateway = lines_of(client, batch.output_file_id) + lines_of(client, batch.error_file_id)
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    write_rows(source, lines)
    quick.command("run", source, "-o", output)
    for good, bad in (at_gateway, read_rows(output)):
        check_decision(good["response"]["body"], direct)
        assert (bad["custom_id"], bad["response"]["status_code"]) == ("b", 400)
    assert batch.usage.input_tokens == at_gateway[0]["response"]["body"]["usage"]["input_tokens"]


def test_a_taught_question_gets_its_head_on_every_route_and_in_batches(quick, tmp_path):
    texts = [(f"{verb} {n * 37}", verb) for n in range(3, 83) for verb in ("sort", "reverse")]
    asked = {"type": "choice", "instructions": "Which task?", "choices": ["sort", "reverse"]}
    examples = [{"text": text, "task": verb} for text, verb in texts]
    taught = quick.client.teach(examples, {"task": asked}, template="{text}", progress=False)
    (file := tmp_path / "taught.json").write_text(json.dumps(taught))
    text = "reverse 4021"
    wanted = ask_directly(quick, taught, text)["task"]
    untaught = ask_directly(quick, {"task": asked}, text)["task"]
    assert (wanted.value, wanted.sure) == ("reverse", True)
    assert wanted.confidence != close(untaught.confidence)

    listed = asked | {"choices": [{"value": "sort"}, {"value": "reverse"}]}
    body = {"model": LLADA, "input": text, "questions": [listed | {"name": "task"}, listed]}
    with_chat = {"model": LLADA, "messages": chat(text), "questions": {"task": asked}}
    lines = [line("a", body, url=DECISIONS)]
    with GatewayProcess(*quick.flags, "--questions", file) as gateway, typesafe(gateway) as other:
        client = gateway.client
        decisions = [client.decisions.create(**body).to_dict()]
        chats = [json.loads(gateway.fetch("POST", CHAT, with_chat)[1])]
        for bodies, each in ((decisions, lines[0]), (chats, line("a", with_chat))):
            batch = ended(client, start_batch(client, [each], endpoint=each["url"]))
            bodies.append(lines_of(client, batch.output_file_id)[0]["response"]["body"])
        criteria = {"instructions": "Which task?", "criteria": dict.fromkeys(asked["choices"])}
        reply = other.system_one(state=text, questions={"task": {"type": "choice", **criteria}})
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    write_rows(source, lines)
    quick.command("run", source, "-o", output, "--questions", f"@{file}")
    decisions.append(read_rows(output)[0]["response"]["body"])

    for named, unnamed in (each["answers"] for each in decisions):
        assert (named["confidence"], named["sure"]) == (close(wanted.confidence), True)
        assert (unnamed["confidence"], "sure" in unnamed) == (close(untaught.confidence), False)
    for answer in (each["choices"][0]["answers"]["task"] for each in chats):
        assert (answer["confidence"], answer["sure"]) == (close(wanted.confidence), True)
    answer = reply.raw_http_response.json()["answers"]["task"]
    assert (answer["probabilities"], answer["x_sure"]) == (close(wanted.probabilities), True)


@pytest.fixture(scope="module", params=["small", pytest.param(SMOL, marks=pytest.mark.long)])
def smol(request, server, tmp_path_factory):
    """SmolLM2, or a small random model with its tokenizer: no check needs a wise answer."""
    if (model := request.param) != SMOL:
        model, source = tmp_path_factory.mktemp("smol") / "model", Checkpoint(SMOL).folder
        fields = {"vocab_size": 49152, "max_position_embeddings": 8192, "eos_token_id": 2}
        stored = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
        random_checkpoint(model, "llama", fields, stored)
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(source / name, model / name)
    with Queue(server) as queue, GatewayProcess(*queue.flags, "--api-key", KEY) as gateway:
        queue.worker("--model", model)
        yield gateway


@pytest.mark.timeout(900)  # it reads long prompts, with up to 255 described choices
def test_jevcompat_passes_every_check_on_a_chat_model(smol, tmp_path):
    url, report = f"http://127.0.0.1:{smol.port}", tmp_path / "report.json"
    options = ["--key", KEY, "--timeout", "200", "--json", report]
    command = [sys.executable, "-m", "jevcompat.cli", "test", url, *options]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout
    results = {each["id"]: each["status"] for each in json.loads(report.read_text())["results"]}
    del results["auth.ignored-when-off"]  # it has a key
    assert set(results.values()) == {"pass"}, done.stdout


def test_a_conversation_with_tool_calls_reaches_a_model_that_knows_no_tools(smol):
    [model, *_] = smol.client.models.list()

    def probability(found):
        items = [
            {"role": "user", "content": "Where is my parcel?"},
            {"type": "custom_tool_call", "call_id": "a", "name": "track", "input": "17"},
            {"type": "custom_tool_call_output", "call_id": "a", "output": found},
        ]
        asked = [{"type": "predicate", "instructions": "Was it delivered?"}]
        decision = smol.client.decisions.create(model=model.id, input=items, questions=asked)
        return decision.answers[0].probability

    assert probability("It was delivered.") != close(probability("It is lost."))
