"""What the engine and a worker make of the values that a request leaves unset."""

import json

import msgpack
import pytest

from dfastllm import DFastLLMConfig, ModelLoadError, SamplingParams, ValidationError
from dfastllm.api.defaults import MODEL_FIELDS, OpenLength
from dfastllm.broker import wire
from dfastllm.broker.leases import Claim
from dfastllm.broker.row_wire import SharedMessage
from dfastllm.engine.models.loader import load_model
from dfastllm_producer.jobs.plan import JobPlan
from dfastllm_producer.jobs.rows import RowRules
from dfastllm_worker.attempt import Attempt
from tests.support.checkpoints import copy_checkpoint
from tests.support.cores import add, core_on, finish, params_for, step
from tests.support.short_forms import all_pairs
from tests.support.tiny import chat

SDARS = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "do_sample": True}
LABELS = ["1", "2", "3"]
NO_LIMIT = OpenLength()


def load(folder, generation=None, **config):
    copy_checkpoint("tiny-llada", folder / "model", **config)
    if generation:
        (folder / "model/generation_config.json").write_text(json.dumps(generation))
    return load_model(DFastLLMConfig(model=str(folder / "model"), dtype="float32"))


def attempt_at(core, payload, unset=b"", shared=b"", progress=b""):
    identity = "job:1" if shared else "a", "token", "job" if shared else "", shared, "1-0"
    attempt = Attempt(Claim(*identity, payload, progress, 5, 1, 0, *[False] * 3, 0, 0, None, unset))
    attempt.read(can_chat=True)
    attempt.prepare(core)
    return attempt


def sampling_of(request):
    params = request.spec.params
    return params.temperature, params.top_k, params.top_p


@pytest.mark.parametrize("fields", [{"one_of": LABELS}, {"form": "[[a: 1|2|3]]"}])
def test_labels_are_greedy_unless_a_temperature_is_given(llada, fields):
    def answers(params):
        return {choice.text for choice in llada.generate(chat("shuffle 123"), params).outputs}

    unset = SamplingParams(n=24, seed=1).replace(**fields)
    assert answers(unset) == answers(unset.replace(temperature=0)) and len(answers(unset)) == 1
    assert len(answers(SamplingParams(n=24, seed=1, temperature=1).replace(**fields))) > 1
    assert unset.replace(**dict.fromkeys(fields)).temperature == 1


@pytest.mark.parametrize(
    ("generation", "fields", "expected"),
    [
        (SDARS, {}, (0.6, 20, 0.95)),
        (SDARS, {"temperature": 1, "top_p": 1}, (1, 20, 1)),
        (SDARS, {"temperature": 0}, (0, -1, 1)),
        (SDARS, {"one_of": LABELS}, (0, -1, 1)),
        (SDARS, {"one_of": LABELS, "temperature": 1}, (1, -1, 1)),
        ({"temperature": 0.0, "top_k": None}, {}, (0, -1, 1)),
        ({"temperature": 0.0, "top_k": 1, "top_p": 0.9}, {"n": 2}, (1, -1, 0.9)),
        ({"temperature": 0.6, "do_sample": False}, {}, (0, -1, 1)),
    ],
)
def test_a_checkpoints_sampling_applies_where_a_request_sets_none(
    tmp_path, generation, fields, expected
):
    core = core_on(load(tmp_path, generation))
    message = wire.RequestMessage("a", SamplingParams(**fields))
    queued = attempt_at(core, message.encode(), message.envelope.encode()).request
    assert sampling_of(add(core, "a", message.params)) == sampling_of(queued) == expected


def test_a_generation_config_with_a_bad_value_is_refused(tmp_path):
    with pytest.raises(ModelLoadError, match=r"generation_config\.json: top_p"):
        load(tmp_path, {"top_p": 7})


@pytest.mark.parametrize("fields", [{}, {"one_of": LABELS}])
def test_what_an_earlier_release_stored_still_draws_at_temperature_one(tmp_path, fields):
    core = core_on(load(tmp_path, SDARS))
    payload = msgpack.packb({"v": 1, "prompt": "a", "params": fields})
    shared = msgpack.packb({"v": 1, "params": {}, "template": None, "system": None})
    for attempt in (attempt_at(core, payload), attempt_at(core, payload, shared=shared)):
        assert sampling_of(attempt.request) == (1, -1, 1)


def test_a_job_stays_greedy_and_a_batch_does_not(tmp_path):
    core = core_on(load(tmp_path, SDARS))
    job = RowRules.of_call(None, 7, None, None, False, False)
    batch = RowRules(params=SamplingParams(), envelope=wire.Envelope(MODEL_FIELDS))

    def sampling(rules, **own):
        header = JobPlan.of(rules, ()).header
        payload = rules.shared.encode_row("a", own)
        return sampling_of(attempt_at(core, payload, header.unset, header.shared).request)

    assert (sampling(job), sampling(job, temperature=1)) == ((0, -1, 1), (1, -1, 1))
    assert (sampling(batch), sampling(batch, one_of=LABELS)) == ((0.6, 20, 0.95), (0, -1, 1))


def test_a_worker_that_reads_only_the_payload_is_greedy_with_labels_too():
    request = wire.RequestMessage("a", SamplingParams(one_of=LABELS)).encode()
    row = SharedMessage(SamplingParams()).encode_row("a", {"one_of": LABELS})
    for payload in (request, row):
        assert msgpack.unpackb(payload)["params"] == {"temperature": 0, "one_of": LABELS}


@pytest.mark.parametrize(
    ("length", "fields", "budget", "expected"),
    [
        (NO_LIMIT, {}, 4096, 512),
        (NO_LIMIT, {"n": 2}, 300, 140),
        (NO_LIMIT, {"steps": 200}, 4096, 200),
        (OpenLength(max_tokens=700), {}, 4096, 700),
        (OpenLength(max_bytes=7200), {"logprobs": 0}, 4096, 100),
    ],
)
def test_the_room_of_a_chat_with_no_limit_under_full_attention(
    tmp_path, length, fields, budget, expected
):
    core = core_on(load(tmp_path, max_sequence_length=4096), max_tokens_per_batch=budget)
    request = add(core, [5] * 10, SamplingParams(**fields), open_length=length)
    assert request.spec.canvas.max_tokens == expected


@pytest.mark.parametrize(
    ("name", "room"),
    all_pairs(
        ["bd3lm", "shifted", "causal", "tiny-diffusion-gemma"], [(4096, 1), (333, 2), (171, 1)]
    ),
)
def test_other_models_go_on_until_the_context_or_the_budget_ends(models, name, room):
    budget, n = room
    core = core_on(models(name), max_tokens_per_batch=budget)
    quick = {} if name in ("causal", "tiny-diffusion-gemma") else {"confidence_threshold": 0}
    add(core, [5] * 10, params_for(name, n=n, **quick), open_length=NO_LIMIT)
    slots = budget * (core.model.window.ratio if core.model.window else 1)  # in the full layers
    most = min(core.model.context_length - 10, (slots - 10) // n)
    for choice in finish(core)[-1].outcome.outputs:
        assert choice.finish_reason == "length" and most - 16 < len(choice.token_ids) <= most


def test_chats_with_no_limit_share_a_batch(models):
    core = core_on(models("tiny-bd3lm"), max_tokens_per_batch=800)
    for number in range(8):
        add(core, chat(f"copy 123{number}"), params_for("bd3lm"), open_length=NO_LIMIT)
    step(core)
    assert len(core.scheduler.running) == 8


def test_only_a_prompt_that_leaves_no_room_is_refused(models):
    core = core_on(models("causal"), max_tokens_per_batch=64)
    assert add(core, [5] * 63, SamplingParams(), open_length=NO_LIMIT).spec.canvas.max_tokens == 1
    with pytest.raises(ValidationError, match="prompt"):
        add(core, [5] * 64, SamplingParams(), open_length=NO_LIMIT)


def test_a_long_chat_moves_only_to_a_worker_that_has_room_for_its_saved_tokens(models):
    model = models("causal")
    message = wire.RequestMessage([5] * 10, params_for("causal", max_tokens=16), False, NO_LIMIT)
    stored, core = (message.encode(), message.envelope.encode()), core_on(model)
    first = attempt_at(core, *stored)
    core.add(first.request)
    pieces = []
    for _ in range(40):
        first.absorb(*step(core))
        pieces.append(first.take_write().progress)
    # Release 0.2 has room for 16 tokens, and leaves a log of a later version to others.
    assert [msgpack.unpackb(piece)[0] for piece in pieces] == [1] * 16 + [2] * 24
    [whole] = finish(core)[-1].outcome.outputs

    log = b"".join(pieces)
    assert attempt_at(core_on(model, max_tokens_per_batch=30), *stored, b"", log).needs_tokens == 50
    core = core_on(model, max_tokens_per_batch=60)
    core.add(attempt_at(core, *stored, b"", log).request)
    assert finish(core)[-1].outcome.outputs[0].token_ids == whole.token_ids[:50]
