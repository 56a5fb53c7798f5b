import json
import pickle

import pytest

import dfastllm
from dfastllm import DFastLLMConfig, SamplingParams, ValidationError
from dfastllm.api.prompts import clean_prompt
from dfastllm.broker.wire import RequestMessage
from dfastllm.settings import GatewaySettings, QueueSettings, WorkerSettings

DEEP = {"a": json.loads("[" * 300 + "]" * 300)}


def test_defaults():
    params = SamplingParams()
    assert (params.n, params.max_tokens, params.temperature) == (1, 16, 1.0)
    assert (params.top_p, params.top_k, params.mode) == (1.0, -1, "fast")
    assert SamplingParams(stop="end").stop == ["end"]


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("n", 0),
        ("n", True),
        ("max_tokens", 0),
        ("max_tokens", 1.5),
        ("temperature", -0.1),
        ("temperature", float("nan")),
        ("top_p", 0),
        ("top_p", 1.01),
        ("top_k", -2),
        ("seed", 2**64),
        ("stop", ""),
        ("stop", ["\ud800"]),
        ("stop_token_ids", [-1]),
        ("suffix", "\ud800"),
        ("presence_penalty", 2.1),
        ("repetition_penalty", 0),
        ("logprobs", 21),
        ("json_schema", "{"),
        ("json_schema", [1]),
        ("json_schema", {"const": float("inf")}),
        ("one_of", []),
        ("one_of", "abc"),
        ("mode", "warp"),
        ("steps", 0),
        ("confidence_threshold", 1.5),
        ("cache", "all"),
        ("min_p", 1.1),
        ("logit_bias", {"word": 1}),
        ("logit_bias", {1: 101}),
        ("logit_bias", {1: True}),
        ("logit_bias", dict.fromkeys(range(1025), 1)),
        ("tools", "{"),
        ("tools", ["{"]),
        ("tools", [{"type": "web_search"}]),
        ("tools", [{"function": {"name": 'a"b'}}]),
        ("tools", [{"function": {"name": "f", "paramters": {}}}]),
        ("tools", [{"function": {"name": "f", "parameters": {"type": "string"}}}]),
        ("tools", [{"function": {"name": "f", "description": "\ud800"}}]),
        ("tools", [{"function": {"name": "f"}}] * 2),
        ("tools", [{"function": {"name": f"f{n}"}} for n in range(513)]),
        ("tools", [{"function": {"name": "f", "parameters": DEEP}}]),
        ("tool_choice", "any"),
        ("tool_choice", "required"),
        ("tool_choice", {"type": "function", "function": {"name": "absent"}}),
    ],
)
def test_a_bad_value_names_its_field_in_one_line(field, value):
    with pytest.raises(ValidationError) as caught:
        SamplingParams(**{field: value})
    assert caught.value.field == field
    assert caught.value.message.startswith(field)
    assert "\n" not in caught.value.message


def test_an_unknown_field_suggests_the_nearest():
    with pytest.raises(ValidationError, match="did you mean 'max_tokens'"):
        SamplingParams(max_token=3)


@pytest.mark.parametrize("other", [{"one_of": ["a"]}, {"stop": "a"}])
def test_a_grammar_excludes_another_and_stop_strings(other):
    with pytest.raises(ValidationError, match="regex"):
        SamplingParams(regex="a", **other)


def test_openai_params_keep_zero_and_drop_none():
    params = SamplingParams.from_openai_params(temperature=0, seed=0, max_tokens=None, stop=None)
    assert params == SamplingParams(temperature=0, seed=0)


def test_tools_are_the_same_as_objects_as_flags_and_on_the_wire():
    f, g = ({"type": "function", "function": {"name": name}} for name in "fg")
    params = SamplingParams(tools=[f, g], tool_choice=g, logit_bias={2: 1, 1: -1})
    typed = {"tool_choice": json.dumps(g), "logit_bias": '{"1": -1, "2": 1}'}
    assert SamplingParams(tools=[json.dumps([f]), json.dumps(g)], **typed) == params
    params = params.replace(tools=[{"function": {"name": "f", "parameters": {"a": 2**70}}}, g])
    assert RequestMessage.decode(RequestMessage("a", params).encode()).params == params
    assert (params.callable_tools, params.grammar_field) == ([g], "tools")
    assert SamplingParams(tools=[], logit_bias={}) == SamplingParams()
    assert params.replace(tool_choice="none", regex="a").callable_tools == []
    with pytest.raises(ValidationError, match="regex cannot be used with tools"):
        params.replace(regex="a")


def test_a_reply_can_be_sent_back_as_a_message():
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    reply = {"role": "assistant", "content": None, "reasoning": "so", "parsed": {"a": 1}}
    expected = [
        {"role": "assistant", "content": "", "reasoning_content": "so", "tool_calls": [call]}
    ]
    for given in (call | {"index": 0}, dfastllm.ToolCall("c", "f", "")):
        assert clean_prompt([reply | {"tool_calls": [given]}]) == expected
    assert clean_prompt(expected) == expected


def test_messages_take_text_parts():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert clean_prompt([{"role": "user", "content": parts}]) == [{"role": "user", "content": "ab"}]


@pytest.mark.parametrize(
    "prompt",
    [
        None,
        [],
        ["a"],
        [1, True],
        [-1],
        "half \ud83d",
        [{"role": "user"}],
        [{"role": "user", "content": [{"type": "image_url", "image_url": "x"}]}],
        [{"role": "assistant", "content": "", "tool_calls": [1]}],
        [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": [1]}}]}],
        [{"role": "user", "content": "", "refusal": "No."}],
        [{"role": "user", "content": "", "tool_calls": [{"function": {"name": "f"}}]}],
        [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": DEEP}}]}],
        [{"role": "assistant", "content": None}],
    ],
)
def test_a_bad_prompt_is_refused(prompt):
    with pytest.raises(ValidationError):
        clean_prompt(prompt)


def test_errors_share_a_base_and_survive_pickling():
    error = pickle.loads(
        pickle.dumps(dfastllm.TimeoutError("late", timeout_seconds=2, request_id="r"))
    )
    assert isinstance(error, TimeoutError)
    assert isinstance(error, dfastllm.DFastLLMError)
    assert (str(error), error.timeout_seconds, error.request_id) == ("late", 2, "r")


def test_settings_come_from_argument_then_variable_then_file(tmp_path, monkeypatch):
    file = tmp_path / "settings.toml"
    file.write_text('model = "file"\nthreads = 1\nmax-batch-size = 1\nqueue = "jobs"')
    monkeypatch.setenv("DFASTLLM_THREADS", "2")
    monkeypatch.setenv("DFASTLLM_MODEL", "variable")
    monkeypatch.setenv("DFASTLLM_PORT", "tcp://service:80")  # as Kubernetes sets it
    config = DFastLLMConfig.load(file, model="flag")
    assert (config.model, config.threads, config.max_batch_size) == ("flag", 2, 1)
    assert (config.max_wait_time_ms, QueueSettings.load(file).queue) == (0, "jobs")


def test_bad_settings_name_the_cure(tmp_path):
    with pytest.raises(ValidationError, match=r"--model is required.*LLaDA"):
        DFastLLMConfig()
    with pytest.raises(ValidationError, match="queue must be"):
        QueueSettings(queue="a}b")
    (tmp_path / "a.toml").write_text("thread = 1")
    with pytest.raises(ValidationError, match="did you mean 'threads'"):
        DFastLLMConfig.load(tmp_path / "a.toml", model="m")


def test_a_port_that_kubernetes_sets_for_a_service_is_not_a_setting(tmp_path, monkeypatch):
    monkeypatch.setenv("DFASTLLM_GATEWAY_PORT", "tcp://service:80")
    monkeypatch.setenv("DFASTLLM_METRICS_PORT", "tcp://service:80")
    (tmp_path / "a.toml").write_text("metrics_port = 9400")
    assert GatewaySettings().gateway_port == 8000
    assert WorkerSettings.load(tmp_path / "a.toml").metrics_port == 9400


def test_only_a_variable_is_split_into_keys(monkeypatch):
    monkeypatch.setenv("DFASTLLM_API_KEY", "a, b")
    assert GatewaySettings().api_key == ["a", "b"]
    assert GatewaySettings(api_key=["secret,7"]).api_key == ["secret,7"]


def test_a_model_may_be_given_as_a_path(tmp_path):
    config = DFastLLMConfig(model=tmp_path, adapter=tmp_path / "lora")
    assert (config.model, config.adapter) == (str(tmp_path), str(tmp_path / "lora"))
