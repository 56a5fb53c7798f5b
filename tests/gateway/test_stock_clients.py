"""LangChain, LiteLLM and lm-eval on their defaults. They reach no host but the gateway."""

import os
import socket
from importlib.metadata import version

import pytest
import torch
from packaging.version import Version

from tests.gateway.scripted_model import CALLS
from tests.gateway.support import CHAT_TOOLS, FLAT_TOOLS, KEY, TEXT
from tests.gateway.test_chat_fields import Pair
from tests.support.tiny import chat


@pytest.fixture(scope="module", autouse=True)
def offline():
    real, others = socket.getaddrinfo, []

    def look_up(host, *rest, **options):
        if host != "127.0.0.1":
            others.append(host)
            raise socket.gaierror(host)
        return real(host, *rest, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket, "getaddrinfo", look_up)
        patch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
        for name in [name for name in os.environ if name.startswith(("LANGSMITH", "LANGCHAIN"))]:
            patch.delenv(name)
        yield
    assert not others


@pytest.fixture(params=[False, True], ids=["chat", "responses"])
def langchain(scripted, request):
    from langchain_openai import ChatOpenAI

    url = str(scripted.client.base_url)
    return ChatOpenAI(
        model="scripted", base_url=url, api_key=KEY, use_responses_api=request.param, max_retries=0
    )


def test_langchain_streams_and_fills_a_schema(langchain):
    assert langchain.invoke("hi").text == "Hello there"
    assert "".join(chunk.text for chunk in langchain.stream("hi")) == "Hello there"
    for method in ("json_schema", "function_calling"):
        assert isinstance(langchain.with_structured_output(Pair, method=method).invoke("hi"), Pair)


def test_langchain_runs_a_loop_of_tools(langchain):
    from langchain_core.tools import tool

    @tool
    def add(a: int, b: int) -> int:
        """Add two numbers."""
        return a + b

    model = langchain.bind_tools([add])
    first, *rest = model.stream("hi")
    for message in (model.invoke("hi"), sum(rest, first)):
        assert [call["args"] for call in message.tool_calls] == CALLS
        results = [add.invoke(call) for call in message.tool_calls]
        assert model.invoke([("user", "hi"), message, *results]).text == "It makes seven"


def test_langchain_knows_an_overlong_prompt(langchain):
    from langchain_core.exceptions import ContextOverflowError

    with pytest.raises(ContextOverflowError):
        langchain.invoke("a" * 3000)


@pytest.mark.long  # its import is slow, and it calls through OpenAI's client
def test_litellm(scripted):
    import litellm

    where = {"model": "openai/scripted", "api_base": str(scripted.client.base_url), "api_key": KEY}

    def complete(messages, **fields):
        return litellm.completion(messages=messages, **where, **fields)

    message = complete(chat("hi"), tools=CHAT_TOOLS).choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[1].id, "content": "7"}
    chunks = complete([*chat("hi"), message, result], tools=CHAT_TOOLS, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "It makes seven"
    thinking = {"extra_body": {"chat_template_kwargs": {"enable_thinking": True}}}
    assert complete(chat("hi"), **thinking).choices[0].message.reasoning_content == "Let me ponder"
    Pair.model_validate_json(complete(chat("hi"), response_format=Pair).choices[0].message.content)
    output = litellm.responses(input="hi", tools=FLAT_TOOLS, **where).output
    assert [item.type for item in output] == ["message", "function_call", "function_call"]
    is_new = Version(version("litellm")) >= Version("1.114")  # 1.83 knows only OpenAI's wording
    with pytest.raises(litellm.ContextWindowExceededError if is_new else litellm.BadRequestError):
        complete(chat("a" * 3000))


def test_lm_eval_gets_the_stock_models_likelihoods(scripted, monkeypatch):
    from lm_eval.api.instance import Instance
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    harness = LocalCompletionsAPI(
        base_url=f"http://127.0.0.1:{scripted.gateway.port}{TEXT}",
        model="scripted",
        tokenizer=str(scripted.folder),
        tokenizer_backend="huggingface",
        batch_size=2,
        max_retries=1,
    )
    # Behind the first and the last, the model stops at once.
    pairs = [("a7", "It makes seven"), ("a7", "It makes"), ("a7", "bc")]
    scores = harness.loglikelihood([Instance("loglikelihood", {}, pair, 0) for pair in pairs])
    for pair, score, is_greedy in zip(pairs, scores, (True, True, False), strict=True):
        ids = torch.tensor(harness.tok_encode("".join(pair)))
        with torch.no_grad():
            logprobs = scripted.stock(ids[None]).logits[0, 1:-1].log_softmax(-1)
        expected = logprobs.gather(1, ids[2:, None]).sum().item()
        assert score == (pytest.approx(expected, abs=1e-3), is_greedy)
    asked = Instance("generate_until", {}, ("a7", {"until": [" sev"], "max_gen_toks": 8}), 0)
    assert harness.generate_until([asked]) == ["It makes"]
