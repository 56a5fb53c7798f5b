import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import pytest
from openai.types import Completion

from tests.gateway.support import CHAT, TEXT, ask, question, refused, request_ids, slowly, text_of
from tests.support.tiny import LLADA, chat, greedy


def test_a_chat_gets_what_the_client_library_gets(client, quick):
    direct = quick.client.generate(chat("reverse 1234"), greedy())
    answer = ask(client, "reverse 1234", user="someone", stop=None, tools=[])
    [choice] = answer.choices
    assert (choice.message.content, choice.finish_reason, answer.model) == ("4321", "stop", LLADA)
    assert answer.usage.prompt_tokens == len(direct.prompt_token_ids)
    assert answer.usage.total_tokens == len(direct.prompt_token_ids) + 4
    assert answer.id == f"chatcmpl-{answer._request_id}"


def test_content_parts_stop_and_max_completion_tokens(client):
    parts = [{"type": "text", "text": "copy "}, {"type": "text", "text": "12345"}]
    assert ask(client, parts, stop="4").choices[0].message.content == "123"
    cut = ask(client, max_completion_tokens=5, extra_body={"ignore_eos": True})
    assert (cut.usage.completion_tokens, cut.choices[0].finish_reason) == (5, "length")


def test_a_chat_with_no_length_gets_more_room_than_a_text_completion(client):
    fields = {"max_tokens": None, "extra_body": {"ignore_eos": True, "steps": 8}}
    assert ask(client, **fields).usage.completion_tokens == 128
    assert (
        client.completions.create(model=LLADA, prompt="a", **fields).usage.completion_tokens == 16
    )


def test_a_seed_repeats_all_n_choices(client):
    def sample(seed):
        answer = ask(client, "shuffle 1234567", temperature=1, n=3, seed=seed)
        assert [choice.index for choice in answer.choices] == [0, 1, 2]
        return [choice.message.content for choice in answer.choices]

    assert sample(1) == sample(1) != sample(2)


def test_response_format_constrains_the_answer(client):
    schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": [77]}}}
    assert ask(client, response_format=schema).choices[0].message.content == "77"


def test_logprobs_come_whole_or_with_the_last_chunk(client):
    fields = {"logprobs": True, "top_logprobs": 2}
    whole = ask(client, **fields).choices[0].logprobs.content
    assert [(each.token, len(each.top_logprobs)) for each in whole] == [(d, 2) for d in "123"]
    *_, last = ask(client, stream=True, **fields)
    assert [each.token for each in last.choices[0].logprobs.content] == list("123")


def test_a_suffix_and_our_own_fields_reach_the_worker(client, quick):
    fields = {"suffix": "34", "max_tokens": 4, "temperature": 0, "logprobs": 1}
    ours, kept = {"mode": "standard", "ignore_eos": True}, {"Idempotency-Key": "keep it in Redis"}
    answer = client.completions.create(
        model=LLADA,
        prompt="copy 12",
        **fields,
        extra_body={**ours, "priority": 1},
        extra_headers=kept,
    )
    [direct] = quick.client.generate("copy 12", greedy(**fields, **ours)).outputs
    assert answer.choices[0].text == direct.text
    assert sum(answer.choices[0].logprobs.token_logprobs) == pytest.approx(
        direct.cumulative_logprob, abs=1e-4
    )
    assert quick.redis.hget(f"{quick.prefix}request:{answer._request_id}.0", "priority") == b"1"


def test_a_list_of_prompts_gives_n_choices_each_in_order(gateway, client, quick):
    prompts = [
        quick.client.generate(chat(f"copy {n}"), greedy()).prompt_token_ids for n in (6789, 345)
    ]
    body = {"model": LLADA, "prompt": prompts, "n": 2, "temperature": 0}
    expected = ["6789", "6789", "345", "345"]
    answer = client.completions.create(**body)
    assert [(choice.index, choice.text) for choice in answer.choices] == list(enumerate(expected))
    assert answer.usage.prompt_tokens == sum(map(len, prompts))
    assert client.completions.create(**body | {"prompt": prompts[1]}).choices[0].text == "345"

    # openai's type for a text completion forbids the null finish_reason that its own streams have.
    lenient = openai.OpenAI(base_url=client.base_url, api_key=client.api_key)
    chunks = list(lenient.completions.create(**body, stream=True))
    texts, ended = [""] * 4, []
    for chunk in chunks:
        [choice] = chunk.choices
        assert choice.index not in ended
        texts[choice.index] += choice.text
        ended += [choice.index] if choice.finish_reason else []
    assert (texts, sorted(ended)) == (expected, [0, 1, 2, 3])
    assert Completion.model_validate(chunks[-1].to_dict())


def test_a_stream_joins_to_the_whole_answer_and_ends_with_usage(client):
    fields = {"model": "slow", "extra_body": slowly(16)}
    whole = ask(client, "copy 123456789", **fields)
    usage = {"include_usage": True}
    *chunks, last = ask(client, "copy 123456789", stream=True, stream_options=usage, **fields)
    assert text_of(chunks) == whole.choices[0].message.content
    assert len(chunks) > 2
    assert [chunk.choices[0].delta.role for chunk in chunks[:2]] == ["assistant", None]
    assert [chunk.choices[0].finish_reason for chunk in chunks[-2:]] == [None, "length"]
    assert (last.choices, last.usage) == ([], whole.usage)
    assert len({(chunk.id, chunk.created, chunk.model) for chunk in [*chunks, last]}) == 1


def test_a_stream_is_plain_server_sent_events(gateway, client):
    status, body = gateway.fetch("POST", CHAT, question(stream=True))
    *events, done, rest = body.split("\n\n")
    assert (status, done, rest) == (200, "data: [DONE]", "")
    assert all("usage" not in json.loads(each.removeprefix("data: ")) for each in events)
    with client.chat.completions.stream(**question(n=2)) as stream:
        choices = stream.get_final_completion().choices
    assert [choice.message.content for choice in choices] == ["123", "123"]


def test_a_stream_whose_steps_bring_no_text_is_kept_alive(fleet):
    body = question("copy 4853", model="slow", stream=True, **slowly(400))
    with closing(fleet[1].send("POST", CHAT, body)) as connection:
        assert b": keep-alive\n" in connection.getresponse()


def test_concurrent_streams_keep_to_their_own_answers(client):
    digits = [str(number) for number in range(1000, 1024)]
    with ThreadPoolExecutor(len(digits)) as pool:
        answers = pool.map(lambda d: text_of(ask(client, f"copy {d}", stream=True)), digits)
    assert list(answers) == digits


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"logit_bias": {"one": 5}}, "logit_bias"),
        ({"verbosity": "low"}, "verbosity"),
        ({"echo": True}, "echo"),
        ({"best_of": 2}, "best_of"),
        ({"max_completion_tokens": True}, "max_tokens"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"structured_outputs": {"grammar": "root ::= 'a'"}}, "grammar"),
        ({"structured_outputs": {"regex": "a"}, "guided_regex": "b"}, "structured_outputs"),
        ({"temperature": -1}, "temperature"),
        ({"temprature": 1}, "temprature"),
        ({"self": 1}, "self"),
        ({"priority": 10}, "priority"),
        ({"priority": True}, "priority"),
        ({"model": None}, "model"),
        ({"messages": "hello"}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": chat([{"type": "image_url", "image_url": {"url": "x"}}])}, "messages"),
        ({"logprobs": 3}, "logprobs"),
        ({"response_format": {"type": "json_object"}, "json_schema": {}}, "response_format"),
        ({"stream_options": {"include_usage": True}}, "stream_options"),
        ({"stream": True, "stream_options": {"usage": True}}, "stream_options.usage"),
    ],
)
def test_a_bad_field_is_a_400_that_names_it_and_queues_nothing(client, quick, fields, param):
    before = request_ids(quick)
    error = refused(openai.BadRequestError, ask, client, extra_body=fields)
    assert (error.code, error.type, error.param) == ("validation_error", "validation_error", param)
    assert request_ids(quick) <= before


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        (CHAT, "{", "not JSON"),
        (CHAT, "[" * 100_000, "not JSON"),
        (CHAT, b"\xff\xff\xff", "not JSON"),
        (CHAT, "[]", "JSON object"),
        (CHAT, question("\ud800"), "surrogate"),
        (CHAT, question(**{"\ud800": 1}), "unknown field"),
        (CHAT, question(temperature=float("nan")), "temperature"),
        (TEXT, {"model": LLADA}, "prompt is required"),
        (TEXT, {"model": LLADA, "prompt": []}, "prompt must be"),
        (TEXT, {"model": LLADA, "prompt": ["a", 1]}, "prompt must be"),
        (TEXT, {"model": LLADA, "prompt": chat("a")}, "messages go to"),
        (TEXT, {"model": LLADA, "prompt": [chat("a")]}, "messages go to"),
        (TEXT, {"model": LLADA, "prompt": ["a"] * 1025}, "use a batch"),
    ],
    ids=lambda value: str(value)[:20].encode("ascii", "replace").decode(),
)
def test_a_malformed_body_is_a_400(gateway, path, body, words):
    status, message = gateway.refusal("POST", path, body)
    assert status == 400
    assert words in message


@pytest.mark.parametrize("stream", [False, True])
def test_what_only_a_worker_can_refuse_is_a_400_before_any_stream_opens(client, stream):
    schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "nothing"}}}
    error = refused(openai.BadRequestError, ask, client, stream=stream, response_format=schema)
    assert error.param == "json_schema"
    prompts = ["copy 1", "copy 2", "copy 3", "1" * 600]
    create = client.completions.create
    error = refused(openai.BadRequestError, create, model="slow", prompt=prompts, stream=stream)
    assert "512" in error.message


def test_openais_ways_to_ask_for_nothing_special_are_accepted(client):
    assert ask(client, temperature=2, top_p=0).choices[0].message.content == "123"
    assert len(client.completions.create(model=LLADA, prompt="a", n=2, best_of=2).choices) == 2


def test_a_small_body_cannot_grow_huge_through_its_prompts(client, quick):
    before, fields = request_ids(quick), {"prompt": ["a"] * 500, "suffix": "x" * 100_000}
    error = refused(openai.BadRequestError, client.completions.create, model=LLADA, **fields)
    assert ("fewer prompts" in error.message, request_ids(quick) - before) == (True, set())


def test_probabilities_blanks_and_steps_are_added_to_a_choice(client):
    fields = {"one_of": ["12", "21"], "probabilities": True}
    [choice] = ask(client, "reverse 12", logprobs=True, extra_body=fields).choices
    assert (choice.message.content, choice.logprobs.content[0].step) == ("21", 1)
    assert choice.probabilities["21"] > 0.9 and choice.label_mass > 0.9
    chunks = list(ask(client, "reverse 123", stream=True, extra_body={"form": "3[[rest: 2]]"}))
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == "321"
    assert chunks[-1].choices[0].blanks["rest"]["text"] == "21"
    assert not ask(client).choices[0].model_extra


def test_scores(client, quick):
    def post(**fields):
        return client.post("/score", cast_to=object, body={"model": LLADA, **fields})

    texts = ["4321", "1234"]
    body = post(messages=chat("reverse 1234"), continuations=texts, samples=4)
    expected = quick.client.score(chat("reverse 1234"), texts, samples=4)
    assert [(d["index"], d["logprob"], d["is_greedy"], d["num_tokens"]) for d in body["data"]] == [
        (index, pytest.approx(score.logprob, abs=1e-4), index == 0, 4)
        for index, score in enumerate(expected)
    ]
    for fields, cause in [
        ({"continuations": ["a"]}, "either prompt or messages"),
        ({"prompt": "a", "continuations": []}, "continuations"),
        ({"prompt": "a", "continuations": [""]}, "not empty"),
        ({"prompt": "a", "continuations": ["a"], "temperature": 0}, "temperature"),
        ({"prompt": "a", "continuations": ["a", "a" * 5000]}, "does not fit"),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause):
            post(**fields)
