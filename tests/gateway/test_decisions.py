"""The two decision routes up to the queue: what they become, and what they refuse."""

import json
from contextlib import closing

import jsonschema
import openai
import pytest
import typesafe_sdk
import zstandard

from dfastllm import SamplingParams
from dfastllm.api.questions import Head, read_questions
from dfastllm.broker.row_wire import SharedMessage
from dfastllm.settings import GatewaySettings
from dfastllm_producer.gateway.systemone import SystemOneBody
from dfastllm_producer.jobs.rows import RowRules
from dfastllm_producer.openai.completion_request import CompletionRequest
from dfastllm_producer.openai.schemas import checked
from tests.gateway.support import (
    CHAT,
    DECISIONS,
    KEY,
    SYSTEMONE,
    GatewayProcess,
    ended,
    ending_of,
    line,
    lines_of,
    refused,
    request_ids,
    start_batch,
    typesafe,
)
from tests.support.queues import Queue, dfastllm
from tests.support.tiny import LLADA, chat
from tests.support.waiting import until

URGENT = {"type": "predicate", "instructions": "Is it urgent?"}
NOUL = URGENT | {"type": "noul"}
STARS = {"type": "score", "instructions": "How good?", "levels": [1, 2, 3]}


def choice(*values, **fields):
    choices = [{"value": value} for value in values]
    return {"type": "choice", "instructions": "Which?", "choices": choices, **fields}


def score(*labels, **fields):
    levels = [{"label": label} for label in labels]
    return {"type": "score", "instructions": "How good?", "levels": levels, **fields}


def decision(*questions, **fields):
    return {"model": LLADA, "input": "Help!", "questions": [*questions] or [URGENT], **fields}


def state(question=NOUL, **fields):
    return {"model": "jev-latest", "state": "Help!", "questions": {"q.1": question}, **fields}


def sealed(question, **changes):
    """With a head that is well formed and large, though no model has taught it."""
    [read] = read_questions({"q": question}).values()
    fields = {"model": "m", "fingerprint": "abc", "quantization": None, "weights": "A" * 50_000}
    fields |= {"template": ["", ""], "system": [], "cutoffs": [None] * len(read.labels)}
    return question | {"head": Head.seal(question=read.wording, **fields | changes).model_dump()}


TAUGHT = {"urgent": sealed(URGENT), "stars": sealed(STARS)}


def queued(body, taught=None):
    parsed = CompletionRequest.parse(DECISIONS, body, GatewaySettings(), taught)
    [request] = parsed.requests
    return request


def test_a_decision_becomes_our_questions():
    parts = [{"type": "input_text", "text": "Rate"}, {"type": "input_json", "data": {"é": 1}}]
    levels = [{"label": "bad", "description": "Awful"}, {"label": "good"}]
    asked = [URGENT, choice(True, "maybe"), choice(True, "true", name="both")]
    request = queued(decision(*asked, score(levels=levels, instructions=parts), cache_salt="a"))
    assert (request.prompt, request.params.cache_salt, request.open_length) == ("Help!", "a", None)
    questions = request.params.questions
    assert {name: each.labels for name, each in questions.items()} == {
        "questions[0]": ["false", "true"],
        "questions[1]": ["true", "maybe"],
        "both": ["true", '"true"'],
        "questions[3]": ["bad", "good"],
    }
    assert questions["questions[3]"].instructions == 'Rate\n{"é": 1}'
    assert questions["questions[3]"].label_descriptions == ["Awful", None]


def test_every_kind_of_input_item_reaches_the_chat():
    items = [
        {"role": "developer", "content": [{"type": "input_text", "text": "Be fair."}]},
        {"role": "user", "content": [{"type": "input_json", "data": [{"id": 7}]}]},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}], "phase": None},
        {"type": "function_call", "call_id": "a", "name": "find", "arguments": '{"id": 7}'},
        {"type": "custom_tool_call", "call_id": "b", "name": "shell", "input": "ls"},
        {"type": "function_call_output", "call_id": "a", "output": "found"},
        {"type": "custom_tool_call_output", "call_id": "b", "output": "a.txt"},
    ]
    prompt = queued(decision(input=items)).prompt
    assert [(each["role"], each["content"]) for each in prompt] == [
        ("system", "Be fair."),
        ("user", '[{"id": 7}]'),
        ("assistant", "No."),
        ("tool", "found"),
        ("tool", "a.txt"),
    ]
    arguments = [call["function"]["arguments"] for call in prompt[2]["tool_calls"]]
    assert arguments == ['{"id": 7}', '{"input": "ls"}']


def test_a_state_becomes_our_questions():
    asked = {
        "noul": {"type": "noul", "criteria": {"true": ["now"], "false": None}},
        "blank": {"type": "noul"},
        "taught": {"type": "noul"},
        "team": {"type": "choice", "instructions": {"a": 1}, "criteria": {"x": None, "y": "Why"}},
        "mood": {"type": "score", "criteria": [["calm"], {"label": "mad", "description": "Loud"}]},
    }
    body = checked(SystemOneBody, {"state": {"é": [1]}, "questions": asked, "x_trace": 1})
    body.fill_instructions({"taught"})
    assert body.as_prompt() == '{"é": [1]}'
    assert [
        (each.type, each.instructions, each.labels, each.label_descriptions)
        for each in body.settings()["questions"].values()
    ] == [
        ("predicate", "", ["false", "true"], [None, '["now"]']),
        ("predicate", "Is this true?", ["false", "true"], [None, None]),
        ("predicate", "", ["false", "true"], [None, None]),
        ("choice", '{"a": 1}', ["x", "y"], [None, "Why"]),
        ("score", "", ['["calm"]', "mad"], [None, "Loud"]),
    ]


IMAGE = [{"type": "input_image", "image_url": "data:image/png;base64,AAAA"}]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (decision(questions=[]), "at least 1"),
        (decision(*[URGENT] * 401), "at most 400"),
        (decision(questions={"a": URGENT}), "valid list"),
        (decision({"type": "span", "instructions": "Where?"}), "'predicate', 'choice', 'score'"),
        (decision({"type": "predicate"}), "instructions"),
        (decision(URGENT | {"instructions": ""}), "'questions[0]': it needs instructions"),
        (decision(URGENT | {"instructions": IMAGE}), "images are not supported"),
        (decision(URGENT | {"name": "a"}, choice("x", "y", name="a")), "the same name"),
        (decision(choice("x")), "at least 2"),
        (decision(choice(*map(str, range(256)))), "at most 255"),
        (decision(choice("x", "y", "x", name="team")), "'team': the label 'x' is given twice"),
        (decision(choice(1, 2)), "questions.0.choice.choices.0.value"),
        (decision(score(*"abcdefghijk")), "at most 10"),
        (decision(input=[]), "input must be text"),
        (decision(input="\ud800"), "lone surrogate"),
        (decision(input=[{"role": "user", "content": IMAGE}]), "images are not supported"),
        (decision(input=[{"role": "user", "content": [{"type": "input_json"}]}]), "each part"),
        (
            decision(input=[{"type": "function_call_output", "call_id": "a", "output": "b"}]),
            "no such call",
        ),
        (decision(stream=True), "decisions come whole"),
        (decision(temperature=1), "unknown field 'temperature'"),
    ],
)
def test_a_bad_decision_gets_its_cause(gateway, body, cause):
    status, message = gateway.refusal("POST", DECISIONS, body)
    assert status == 400
    assert cause in message


@pytest.mark.parametrize(
    ("body", "path", "cause"),
    [
        ('{"state": ', [], "not JSON"),
        (state(state=None), ["state"], "required"),
        (state(state=7), ["state"], "valid string"),
        (state(state=[float("nan")]), ["state"], "JSON cannot"),
        (state(state="\ud800"), ["state"], "lone surrogate"),
        (state(model=None), ["model"], "required"),
        (state(questions={}), ["questions"], "at least 1"),
        (state(assets={"a": {}}), ["assets"], "no images"),
        (state("why?"), ["questions", "q.1"], "type"),
        (state({"type": "box"}), ["questions", "q.1"], "images are not supported"),
        (state(NOUL | {"criteria": {"yes": "a"}}), ["questions", "q.1"], "'true' or 'false'"),
        (state({"type": "score", "criteria": {"0": "a"}}), ["questions", "q.1"], "valid list"),
        (state({"type": "score", "criteria": ["a", "a"]}), ["questions", "q.1"], "twice"),
        (state({"type": "choice", "criteria": {"a": None}}), ["questions", "q.1"], "at least 2"),
    ],
)
def test_a_bad_state_gets_a_422_that_says_where(gateway, body, path, cause):
    before = gateway.count(f"POST {SYSTEMONE}", 422)
    status, text = gateway.fetch("POST", SYSTEMONE, body)
    [fault] = json.loads(text)["detail"]
    assert (status, fault["loc"]) == (422, ["body", *path])
    assert cause in fault["msg"]
    until(lambda: gateway.count(f"POST {SYSTEMONE}", 422) == before + 1)


def test_typesafes_client_lists_the_models_and_understands_errors(gateway):
    with typesafe(gateway) as client, typesafe(gateway, "wrong") as stranger:
        assert {each.name for each in client.models.list().models} == {LLADA, "slow", "asleep"}
        asked = {"state": "Help!", "questions": {"q": NOUL}}
        error = refused(typesafe_sdk.TypeSafeAuthenticationError, stranger.system_one, **asked)
        assert error.body["detail"]["error_type"] == "authentication_error"
        until(lambda: f"{error.request_id} POST {SYSTEMONE}: 401" in gateway.log)
        error = refused(typesafe_sdk.TypeSafeNotFoundError, client.system_one, **asked, model="x")
        assert "there is no model 'x'" in str(error)
    form = {"Content_Type": "multipart/form-data; boundary=x"}
    assert "no images" in gateway.fetch("POST", SYSTEMONE, "--x--", **form)[1]


def test_a_compressed_body_is_read_and_its_whole_size_counts(gateway):
    def send(data):
        return gateway.refusal("POST", DECISIONS, data, Content_Encoding="zstd")

    data = json.dumps(decision(model="nobody", input="a" * 2**21)).encode()
    assert send(zstandard.compress(data[:9]) + zstandard.compress(data[9:]))[0] == 404
    assert send(zstandard.compress(data + b" " * 2**21))[0] == 413
    assert send(zstandard.compress(data)[:20])[0] == 400
    assert "cannot be decompressed" in send(data)[1]


@pytest.mark.parametrize(("url", "body"), [(DECISIONS, decision()), (SYSTEMONE, state())])
def test_a_caller_who_leaves_aborts_the_request(gateway, empty, url, body):
    before = request_ids(empty)
    with closing(gateway.send("POST", url, body | {"model": "asleep"})):
        [request_id] = until(lambda: request_ids(empty) - before)
    assert ending_of(empty, request_id) == "aborted"


def test_both_routes_are_under_the_limits(server):
    limits = ["--rate-limit", 6, "--most-urgent-priority", 3, "--request-timeout", 0.2]
    limits += ["--max-answer-bytes", 100]
    with Queue(server) as queue, GatewayProcess(*queue.flags, *limits) as gateway:
        wide = {"type": "choice", "criteria": dict.fromkeys("abcd")}
        calls = [
            (DECISIONS, decision(priority=0), 400, "at least 3"),
            (SYSTEMONE, state(priority=0), 422, "at least 3"),
            (DECISIONS, decision(choice(*"abcd")), 400, "fewer questions"),
            (SYSTEMONE, state(wide), 422, "fewer questions"),
            (DECISIONS, decision(), 504, "no worker serves"),
            (SYSTEMONE, state(), 504, '{"detail":{"error_type":"timeout"'),
            (DECISIONS, decision(), 429, "6 calls a minute"),
            (SYSTEMONE, state(), 429, "rate_limit_error"),
        ]
        for url, body, status, cause in calls:
            answer = gateway.fetch("POST", url, body)
            assert (answer[0], cause in answer[1]) == (status, True), answer


def test_the_openapi_page_describes_both_bodies(gateway):
    paths = json.loads(gateway.fetch("GET", "/openapi.json")[1])["paths"]
    bodies = [
        (DECISIONS, decision(URGENT, choice("a", True), score("a", "b")), decision(choice("a"))),
        (SYSTEMONE, state(), state({"type": "score", "criteria": ["a"]})),
    ]
    for url, good, bad in bodies:
        schema = paths[url]["post"]["requestBody"]["content"]["application/json"]["schema"]
        jsonschema.validate(good, schema)
        refused(jsonschema.ValidationError, jsonschema.validate, bad, schema)


def test_no_route_returns_a_models_hidden_states(gateway):
    body = {"model": LLADA, "messages": chat("a"), "questions": {"q": {"type": "features"}}}
    status, message = gateway.refusal("POST", CHAT, body)
    assert (status, message) == (400, "question 'q': the type features is only for teach")


def test_a_question_gets_the_head_of_its_name_and_no_other():
    taught = read_questions(TAUGHT)
    body = decision(URGENT, URGENT | {"name": "urgent"}, score("1", "2", "3", name="stars"))
    heads = [each.head for each in queued(body, taught).params.questions.values()]
    assert heads == [None, taught["urgent"].head, taught["stars"].head]


def test_a_chat_may_leave_a_taught_questions_choices_out_as_teach_allows():
    taught = read_questions({"team": sealed({"type": "choice", "choices": ["a", "b"]})})
    body = {"model": "m", "messages": chat("Help!"), "questions": {"team": {"type": "choice"}}}
    parsed = CompletionRequest.parse(CHAT, body, GatewaySettings(), taught)
    [request] = parsed.requests
    assert request.params.questions == taught


@pytest.fixture(scope="module")
def taught_gateway(server, tmp_path_factory):
    file = tmp_path_factory.mktemp("taught") / "taught.json"
    file.write_text(json.dumps(TAUGHT))
    with Queue(server) as queue, GatewayProcess(*queue.flags, "--questions", file) as gateway:
        gateway.queue = queue
        yield gateway


def test_a_question_that_has_a_taught_name_but_differs_is_refused(taught_gateway):
    other, briefed = {"instructions": "Is it late?"}, [{"role": "system", "content": "Be lax."}]
    with_chat = {"model": "m", "messages": chat("Help!")}
    calls = [
        (DECISIONS, decision(URGENT | other | {"name": "urgent"}), "instructions 'Is it urgent?'"),
        (DECISIONS, decision(choice("a", "b", name="urgent")), "type 'predicate'"),
        (DECISIONS, decision(score("3", "2", "1", name="stars")), "'3'], in that order"),
        (DECISIONS, decision(URGENT | {"name": "urgent"}, input=briefed + chat("a")), "one text"),
        (
            SYSTEMONE,
            state(questions={"urgent": NOUL | {"criteria": {"true": "a"}}}),
            "descriptions",
        ),
        (CHAT, with_chat | {"questions": {"urgent": URGENT | other}}, "another name"),
        (CHAT, with_chat | {"questions": {"urgent": sealed(URGENT, model="n")}}, "another head"),
    ]
    for url, body, cause in calls:
        status, text = taught_gateway.fetch("POST", url, body)
        assert (status, cause in text) == (422 if url == SYSTEMONE else 400, True), text


def test_a_batch_stores_a_head_once_and_refuses_a_line_that_differs(taught_gateway):
    client, queue = taught_gateway.client, taught_gateway.queue
    bodies = [decision(URGENT | {"name": "urgent"}, choice("a", "b")) for _ in range(50)]
    bodies.append(decision(choice("a", "b", name="urgent")))
    lines = [line(str(n), body, url=DECISIONS) for n, body in enumerate(bodies)]
    batch = start_batch(client, lines, endpoint=DECISIONS)
    until(lambda: client.batches.retrieve(batch.id).status == "in_progress")
    used = sum(queue.redis.memory_usage(queue.prefix + key, samples=0) or 0 for key in queue.keys())
    assert 100_000 < used < 200_000  # the two heads take 100,000
    client.batches.cancel(batch.id)
    last = lines_of(client, ended(client, batch).error_file_id)[-1]["response"]
    assert "has the type 'predicate'" in last["body"]["error"]["message"]


def test_a_commands_taught_questions_give_their_heads_to_a_batch_files_lines():
    rules = RowRules(params=SamplingParams(questions=TAUGHT), is_openai=True)
    fields = line("a", decision(choice("a", "b"), URGENT | {"name": "urgent"}), url=None)
    row = rules.prepare(1, rules.as_record(1, fields))
    assert 0 < len(row.payload) < 500
    read = SharedMessage.decode(rules.shared.encode()).decode_row(row.payload, can_chat=True)
    heads = {name: each.head for name, each in read.params.questions.items()}
    assert heads == {"questions[0]": None, "urgent": rules.params.questions["urgent"].head}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        ("{", "not JSON"),
        (json.dumps({"urgent": URGENT}), "it has no head"),
        (json.dumps({"urgent": sealed(URGENT, template=["Say: ", ""])}), "a template"),
    ],
    ids=["missing", "broken", "untaught", "framed"],
)
def test_a_gateway_does_not_start_on_a_file_that_it_cannot_use(tmp_path, content, cause):
    file = tmp_path / "taught.json"
    if content:
        file.write_text(content)
    done = dfastllm("gateway", "--port", 0, "--api-key", KEY, "--questions", file, timeout=30)
    assert done.returncode != 0
    assert f"cannot use {file}" in done.stderr
    assert cause in done.stderr


def test_openais_client_understands_a_refusal(client):
    error = refused(openai.BadRequestError, client.decisions.create, **decision(choice("a", "a")))
    assert error.param == "questions"
