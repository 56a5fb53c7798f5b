"""A request of each kind: answered, waiting, and cut off with some of its tokens saved."""

import json
import signal
import threading
from dataclasses import asdict
from functools import partial
from itertools import count

import pytest

from dfastllm import SamplingParams
from tests.support.tiny import chat, is_trial
from tests.support.waiting import until

PASSES = 4  # that a request has had when it is cut off
COPY, JSON = chat("copy 123456789"), chat("json hnqytv 45")
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 8}, "age": {"type": "integer"}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
_DIGITS = {"type": "string", "pattern": "^[0-9]{9}$"}
_TOOL = {"name": "f", "parameters": {"properties": {"n": _DIGITS}, "required": ["n"]}}
_PENALTIES = {"presence_penalty": 0.1, "frequency_penalty": 0.1, "repetition_penalty": 1.1}
_FILTERS = {"top_k": 1, "top_p": 0.9, "temperature": 0.5, "seed": 7, "stop_token_ids": [5]}
_THRESHOLD = {"mode": "fast", "confidence_threshold": 0.5, "max_parallel_tokens": 1}


def _ask(prompt, **fields):
    """In short blocks, so that a few passes make some text final."""
    usual = {"temperature": 0, "max_tokens": 16, "mode": "standard", "block_length": 2}
    return prompt, usual | fields


KINDS = {
    "tiny-llada": {
        "text": _ask(COPY, logprobs=2),
        "choices": _ask(COPY, n=2, **_FILTERS, **_PENALTIES),
        "scattered": _ask(COPY, block_length=16, steps=16, remasking="low_confidence"),
        "cached": _ask(COPY, **_THRESHOLD, cache="dual"),
        "long": _ask(COPY, **_THRESHOLD, max_tokens=160, regex=r"\d{9}"),
        "endless": _ask(COPY, ignore_eos=True),
        "stop": _ask(COPY, stop=["78"]),
        "suffix": _ask("<|user|>copy 123456789<|eot|><|assistant|>", suffix="9", max_tokens=8),
        "schema": _ask(JSON, json_schema=PERSON, max_tokens=48),
        "regex": _ask(COPY, regex=r"12\d{7}"),
        "label": _ask(COPY, one_of=["123456789", "123456780", "987654321"]),
        "special": _ask(chat("copy 123456789<|eot|>"), ignore_eos=True),
        "probabilities": _ask(chat("sort 312"), one_of=["123", "132"], probabilities=True),
        "questions": (COPY, {"questions": {"odd": {"type": "predicate", "instructions": "Odd?"}}}),
        "form": _ask(
            JSON,
            form='{"name": "[[name: 6]]", "age": [[age: 45|46|54]]}',
            probabilities=True,
        ),
        "tools": _ask(
            COPY,
            tools=[{"type": "function", "function": _TOOL}],
            tool_choice="required",
            parallel_tool_calls=False,
            max_tokens=96,
        ),
        "biased": _ask(COPY, logit_bias={17: -100}, min_p=0.1, lookahead=4),
        "continued": _ask(
            [*COPY, {"role": "assistant", "content": "12"}],
            continue_final_message=True,
            add_generation_prompt=False,
            chat_template_kwargs={"enable_thinking": False},
            allow_special_tokens=True,
            cache_salt="salt",
        ),
    },
    "tiny-dream": {"text": _ask(COPY, max_tokens=48)},
    "tiny-bd3lm": {"text": _ask(COPY, block_length=8)},
    "tiny-diffusion-gemma": {"text": _ask(COPY, max_tokens=96, ignore_eos=True, block_length=None)},
    "recorded/llada2.1": {
        "edits": _ask(COPY, edit_threshold=0, steps_per_block=8, block_length=8, ignore_eos=True)
    },
}


def check_same_answer(output, expected):
    """Compare what must be the same, whichever release finishes a request."""
    name = output["request_id"]
    assert output["prompt_token_ids"] == expected["prompt_token_ids"], name
    for choice, other in zip(output["outputs"], expected["outputs"], strict=True):
        assert _essence(choice) == _essence(other), name
        probabilities = pytest.approx(other.get("probabilities") or {}, abs=1e-3)
        assert (choice.get("probabilities") or {}) == probabilities, name
        assert choice.get("answers") == roughly(other.get("answers")), name


def roughly(value):
    """Equal to JSON data that differs only by another processor's rounding."""
    if isinstance(value, dict):
        return {name: roughly(each) for name, each in value.items()}
    if isinstance(value, list):
        return [*map(roughly, value)]
    return pytest.approx(value, rel=1e-3, abs=1e-3) if isinstance(value, float) else value


def _essence(choice):
    return (
        *(choice[name] for name in ("text", "token_ids", "finish_reason")),
        {name: blank["text"] for name, blank in (choice.get("blanks") or {}).items()},
        [(call["name"], call["arguments"]) for call in choice.get("tool_calls") or ()],
    )


def model_flags(model):
    """Relative, so that a record holds nothing of the machine that made it."""
    return "--model", f"tests/fixtures/{model}", "--worker-name", "recorded"


def submit(queue, state, kinds, **options):
    """Submit each as `STATE.KIND`, and return those ids."""
    for kind, (prompt, fields) in kinds.items():
        params = SamplingParams(**fields)
        queue.client.submit(prompt, params, request_id=f"{state}.{kind}", **options)
    return [f"{state}.{kind}" for kind in kinds]


def read(queue, request_ids):
    """Return each kind's output as JSON holds it, once its stream is found to have no seam."""
    outputs = {}
    for name in request_ids:
        chunks, output = list(queue.client.get(name).stream()), queue.client.get(name).result()
        for choice in output.outputs:
            own = [chunk for chunk in chunks if chunk.index == choice.index]
            assert "".join(chunk.new_text for chunk in own) == choice.text, name
            assert [t for chunk in own for t in chunk.token_ids] == choice.token_ids, name
        outputs[name.partition(".")[2]] = asdict(output)
    return json.loads(json.dumps(outputs))


def stalling_worker(queue, passes, *flags):
    """After so many passes, it keeps its leases and does nothing more."""
    return queue.worker(*flags, patch=partial(_stall_after, passes))


def _stall_after(passes):
    from dfastllm.engine.runner.executor import Executor

    real_launch, launches = Executor.launch, count()

    def launch(self, batch):
        if not is_trial(batch) and next(launches) == passes:
            threading.Event().wait()
        return real_launch(self, batch)

    Executor.launch = launch


def answer(queue, model, kinds, *flags):
    """Have each answered as `answered.KIND`, and return the outputs that its client reads."""
    request_ids = submit(queue, "answered", kinds, stream=False)
    worker = queue.worker(*model_flags(model), *flags)
    outputs = read(queue, request_ids)
    worker.send(signal.SIGTERM)
    assert worker.wait() == 0
    return outputs


def begin(queue, model, kinds, *flags):
    """Stream each as `begun.KIND`, and return their worker, which has stalled with all of them."""
    request_ids = submit(queue, "begun", kinds, priority=0)
    together = "--max-batch-size", len(kinds), "--max-wait-time-ms", 60_000
    worker = stalling_worker(queue, PASSES, *model_flags(model), *together, *flags)
    until(lambda: all(queue.saved_steps(name) >= PASSES for name in request_ids))
    return worker
