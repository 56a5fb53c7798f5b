import json
import math
from collections import Counter
from dataclasses import asdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from dfastllm import SamplingParams
from dfastllm.api.progress import Commit, StepRecord
from dfastllm.engine.core import EngineCore
from dfastllm.engine.decoding import rules
from dfastllm.engine.decoding.config import resolve_decoding
from dfastllm.engine.decoding.masked import MaskNoise
from dfastllm.engine.kernels.sampling import keep_top_by_sorting
from dfastllm.engine.models.catalog import FAMILIES
from dfastllm.engine.ragged import Ragged
from dfastllm.engine.runner.forward_batch import (
    SAMPLING_SETTINGS,
    Penalties,
    Sampled,
    SamplingBatch,
    sampling_settings,
)
from dfastllm.engine.runner.sampler import Sampler
from tests.engine.test_references import packed_logits
from tests.support.cores import add, core_on, finish
from tests.support.short_forms import all_pairs
from tests.support.tiny import TRAINED, chat, greedy, reference

LOGITS = torch.tensor([2.0, 1.0, 0.5, 0.0, -1.0, -2.0, 1.5])
MIXED = [
    {"mode": "standard", "temperature": 1.2, "n": 2, "logprobs": 2},
    {"mode": "fast", "temperature": 1.0, "top_p": 0.9, "presence_penalty": 1.0},
    {"mode": "turbo", "temperature": 1.5, "top_k": 4, "repetition_penalty": 1.3},
    {"mode": "streaming", "temperature": 1.0, "stop": "77", "frequency_penalty": 0.5},
    {"steps": 6, "remasking": "origin", "temperature": 1.0},
    {"regex": "[0-9]{4}-[a-c]{3}", "temperature": 1.0, "logprobs": 0},
]


def decoding_of(family="llada", **fields):
    return resolve_decoding(SamplingParams(**fields), FAMILIES[family], 32)


def sample(rows=1, family="llada", penalties=None, tile_logits=2**24, logits=LOGITS, **fields):
    """Run the sampler on given logits, through a head that changes nothing."""
    model = SimpleNamespace(
        vocab_size=7, banned_ids=(), stop_ids=(), device=torch.device("cpu"), logits=torch.clone
    )
    model.keep_top, model.fuses_renoising = keep_top_by_sorting, False
    settings = sampling_settings(SamplingParams(**fields), decoding_of(family, **fields))
    batch = SamplingBatch(
        settings=np.array([settings] * rows, SAMPLING_SETTINGS),
        keys=np.arange(rows) ^ 5,
        bans_stops=np.zeros(rows, bool),
        constrained=np.zeros(0, int),
        allowed=np.zeros((0, 7), bool),
        penalties=penalties,
    )
    sampled = Sampler(model, tile_logits).launch(logits.expand(rows, -1), batch)()
    return Sampled(*(column.tolist() for column in sampled))


def choose(decodings, confidence, is_deferred=None, bounds=None):
    """Run the rules on several sequences at once, and return the indices that each commits."""
    state, lists = (
        np.zeros(len(decodings), list(MaskNoise.columns)),
        Ragged(np.array(list(map(len, confidence)))),
    )
    state["threshold"] = [math.inf if d.threshold is None else d.threshold for d in decodings]
    state["left_to_right"] = [d.order == "left_to_right" for d in decodings]
    flat = np.concatenate(confidence)
    deferred = np.concatenate(is_deferred) if is_deferred else np.zeros(len(flat), bool)
    bounds = tuple(np.array(bounds or [(1, 9)] * len(decodings)).T)
    chosen = rules.choose(state, lists, bounds, flat, flat, deferred)
    return [np.flatnonzero(chosen[lists.span(i)]).tolist() for i in range(len(decodings))]


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(1, 7, 1), (0.5, 7, 1), (2, 3, 1), (1, 7, 0.7), (1.5, 4, 0.8)],
)
def test_draws_follow_the_filtered_distribution(temperature, top_k, top_p):
    scores = LOGITS[None]
    for warper in (
        TemperatureLogitsWarper(float(temperature)),
        TopKLogitsWarper(top_k),
        TopPLogitsWarper(top_p),
    ):
        scores = warper(None, scores)
    counts = Counter(sample(20_000, temperature=temperature, top_k=top_k, top_p=top_p).token_ids)
    for token, share in enumerate(scores[0].softmax(0).tolist()):
        assert counts[token] / 20_000 == pytest.approx(share, abs=0.012 if share else 0)


def test_tiles_do_not_change_the_draws():
    penalties = Penalties(
        np.zeros(50, int), np.ones(50, int), np.array([0]), np.ones(1), np.ones(1)
    )
    whole, tiled = (
        sample(50, penalties=penalties, presence_penalty=1, tile_logits=n) for n in (999, 21)
    )
    assert whole.token_ids == tiled.token_ids


def test_penalties_are_applied_to_the_logits_but_not_to_logprobs(llada, monkeypatch):
    fields = {"presence_penalty": 0.25, "frequency_penalty": 0.5, "repetition_penalty": 2}
    core, batches = core_on(llada._core.model), []
    launch = core._runner.executor.launch
    monkeypatch.setattr(core._runner.executor, "launch", lambda b: batches.append(b) or launch(b))
    # Token 6 is only in the prompt, and 97 is a stop token.
    request = add(core, [6, 0, 6], greedy(max_tokens=5, **fields))
    commits = tuple(Commit(offset, token, 0) for offset, token in {0: 0, 1: 4, 2: 0, 4: 97}.items())
    request.restore([StepRecord(0, commits, "", ())])
    core.step()
    result = sample(penalties=batches[0].heads[0].batch.penalties, temperature=0, **fields)
    expected = torch.tensor([1.0 - 1.25, 1.0, 0.5, 0.0, -2.0 - 0.75, -2.0, 0.75]).softmax(0)
    assert (result.token_ids, result.confidence) == ([1], [pytest.approx(expected[1].item())])
    assert result.logprobs == [pytest.approx(LOGITS.log_softmax(0)[1].item())]


def test_confidence_and_scores_are_measured_as_each_family_does():
    probs, cold = LOGITS.softmax(0), (LOGITS / 0.01).softmax(0)
    assert sample(temperature=0.01, mode="standard").confidence == [pytest.approx(probs[0].item())]
    assert sample(family="sdar", temperature=0.01, mode="standard").confidence == [
        pytest.approx(cold[0].item())
    ]
    margin = sample(temperature=0, remasking="topk_margin").scores
    assert margin == [pytest.approx((probs[0] - probs[6]).item())]
    entropy = sample(temperature=0, remasking="entropy").scores
    assert entropy == [pytest.approx((probs * probs.log()).sum().item())]


@pytest.mark.parametrize(
    ("fields", "confidence", "expected"),
    [
        ({"mode": "fast"}, [0.5, 0.95, 0.2, 0.9], [1, 3]),
        ({"mode": "fast"}, [0.5, 0.6, 0.2], [1]),
        ({"mode": "turbo"}, [0.79, 0.1, 0.9, 0.8], [2, 3]),
        ({"mode": "streaming"}, [0.95, 0.91, 0.5, 0.99], [0, 1]),
        ({"mode": "streaming"}, [0.1, 0.99], [0]),
    ],
)
def test_the_commit_rules(fields, confidence, expected):
    assert choose([decoding_of(**fields)], [confidence]) == [expected]


def test_a_stop_token_waits_until_all_before_it_is_committed():
    confidence, stops = [[0.3, 0.4, 0.99], [0.95, 0.95, 0.99]], [[False, False, True]] * 2
    assert choose([decoding_of()] * 2, confidence, stops) == [[1], [0, 1, 2]]


def choose_for_one(decoding, candidates, quota, limit):
    """The rules, written out for one sequence."""
    confidence, is_deferred = zip(*candidates, strict=True)
    indices, in_order = range(len(candidates)), decoding.order == "left_to_right"
    tried, sure = sorted(indices, key=lambda i: 0 if in_order else -confidence[i]), []
    for index in tried:
        needed = decoding.threshold
        if needed is None or min(confidence[i] for i in [*sure, index]) < needed:
            break
        sure.append(index)
    if in_order:
        return list(indices[: min(limit, max(quota, len(sure)))])
    ranked = sorted(
        indices, key=lambda i: (is_deferred[i], 0 if is_deferred[i] else -confidence[i])
    )
    chosen = [i for rank, i in enumerate(ranked) if rank < quota or i in sure][:limit]
    return sorted(i for i in chosen if not is_deferred[i] or set(range(i)) <= set(chosen))


RULES = [{"mode": mode} for mode in ("standard", "fast", "turbo", "streaming")]
CANDIDATE = st.tuples(st.integers(0, 64).map(lambda n: 1 - (n / 64) ** 2), st.booleans())


@given(
    st.lists(
        st.tuples(
            st.sampled_from([*RULES, {"mode": "turbo", "regex": "a"}]).map(
                lambda f: decoding_of(**f)
            ),
            st.lists(CANDIDATE, min_size=1, max_size=8),
            st.integers(1, 4),
            st.integers(1, 9),
        ),
        min_size=1,
        max_size=6,
    )
)
def test_the_rules_give_each_sequence_of_a_batch_what_it_would_get_alone(batch):
    decodings, candidates, quotas, limits = zip(*batch, strict=True)
    confidence, stops = ([[pair[i] for pair in own] for own in candidates] for i in (0, 1))
    chosen = choose(decodings, confidence, stops, list(zip(quotas, limits, strict=True)))
    assert chosen == [choose_for_one(*each) for each in batch]
    assert all(chosen)


@pytest.mark.parametrize("name", TRAINED)
def test_the_default_modes_do_not_let_an_early_end_token_empty_an_answer(engines, name):
    emptied = [case for case in reference(name)["cases"] if case["text"] == ""]
    assert emptied
    for case in emptied:
        lengths = {
            "max_tokens": case["settings"]["gen_length"],
            "block_length": case["settings"]["block_length"],
        }
        for mode in ("fast", "turbo", "streaming"):
            assert (
                engines(name)
                .generate(case["messages"], greedy(mode=mode, **lengths))
                .outputs[0]
                .text
            )


@pytest.mark.parametrize(
    ("fields", "most"), [({"mode": "streaming"}, 8), ({"max_parallel_tokens": 3}, 3)]
)
async def test_max_parallel_tokens_bounds_a_step(llada, fields, most):
    chunks = [
        c async for c in llada.generate_stream(chat("json bob 42"), greedy(max_tokens=32, **fields))
    ]
    counts = [0, *(chunk.unmasked_count for chunk in chunks[:-1])]
    assert max(np.diff(counts)) == most
    assert chunks[0].new_text or "mode" not in fields


@pytest.mark.parametrize("name", TRAINED)
def test_a_seed_gives_the_same_tokens_whatever_the_batch_mates(engines, name):
    params = [greedy(seed=i, block_length=8, **fields) for i, fields in enumerate(MIXED)]
    prompt = chat("shuffle 1234567")
    together = engines(name).generate_batch([prompt] * len(params), params)
    for own, output in zip(params, together, strict=True):
        alone = engines(name).generate(prompt, own)
        assert [c.token_ids for c in alone.outputs] == [c.token_ids for c in output.outputs]


def test_choices_seeds_and_unseeded_requests_differ(llada):
    params = SamplingParams(n=8, mode="standard", seed=1)
    first, second, *unseeded = (
        [choice.text for choice in llada.generate(chat("shuffle 1234567"), each).outputs]
        for each in (params, params.replace(seed=2), *[params.replace(seed=None)] * 2)
    )
    assert len(set(first)) > 4
    assert first != second
    assert unseeded[0] != unseeded[1]


@pytest.mark.parametrize(
    ("name", "fields"), all_pairs([*TRAINED, "recorded/llada2.1", "recorded/fast-dllm-v2"], MIXED)
)
def test_a_choice_can_be_saved_restored_and_rolled_back_at_any_step(engines, name, fields):
    core = EngineCore(engines(name)._core.model, engines(name).config)
    params = greedy(seed=4, max_tokens=12, block_length=8, cache="none", **fields)
    request = core.input_processor.prepare("r", chat("shuffle 1234567"), params)

    def run_on():
        core.add(request)
        steps = finish(core)
        return [record for update in steps for record in update.records], steps[-1].outcome

    log, whole = run_on()
    for cut in range(0, len(log) + 1, params.n):
        request.restore(log[:cut])
        rest, output = run_on()
        assert sorted(record.choice for record in log[:cut] + rest) == sorted(r.choice for r in log)
        assert [c.token_ids for c in output.outputs] == [c.token_ids for c in whole.outputs]
        for choice in whole.outputs:
            assert (
                "".join(r.new_text for r in log[:cut] + rest if r.choice == choice.index)
                == choice.text
            )


def test_a_penalty_counts_committed_tokens_but_not_the_padding(engines):
    engine, params = (
        engines("tiny-llada2-moe"),
        greedy(max_tokens=24, block_length=8, ignore_eos=True),
    )
    plain, penalised = (
        engine.generate([1, 2], params.replace(presence_penalty=p, frequency_penalty=p)).outputs[0]
        for p in (-2, 2)
    )
    assert len(set(penalised.token_ids)) > len(set(plain.token_ids))
    params = greedy(max_tokens=32, mode="standard", frequency_penalty=2)
    assert engines("tiny-llada").generate(chat("copy 123"), params).outputs[0].text == "123"


def test_logprobs_are_those_of_the_step_that_committed_each_token(llada):
    params = greedy(max_tokens=4, block_length=1, mode="standard", logprobs=20, ignore_eos=True)
    output = llada.generate(chat("shuffle 1234"), params)
    [choice], prompt = output.outputs, output.prompt_token_ids
    for i, entry in enumerate(choice.logprobs):
        canvas = prompt + choice.token_ids[:i] + [100] * (4 - i)
        expected = packed_logits(llada._core.model, [canvas], [None])[0][
            len(prompt) + i
        ].log_softmax(0)
        assert entry.logprob == pytest.approx(expected[entry.token_id].item(), abs=1e-4)
        assert [top.token_id for top in entry.top[:3]] == expected.topk(3).indices.tolist()
    assert "".join(entry.token for entry in choice.logprobs) == choice.text
    assert choice.cumulative_logprob == pytest.approx(math.fsum(e.logprob for e in choice.logprobs))
    json.dumps(asdict(output), allow_nan=False)
