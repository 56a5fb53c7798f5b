"""Against the makers' own code, as recorded in each reference.json."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
import torch

from dfastllm import SamplingParams
from dfastllm.engine.kernels.fused_layers import FusedBody
from dfastllm.engine.models.geometry import BlockMask, EndAlignedBlocks
from dfastllm.engine.warmup.checks import sample_metadata
from tests.support.cores import add, core_on, finish
from tests.support.tiny import RECORDED, TASKS, TRAINED, chat, greedy, is_right, reference

CASES = [(name, case) for name in [*TRAINED, *RECORDED] for case in reference(name)["cases"]]
WITH_LOGITS = [name for name in RECORDED if reference(name)["forward"] and "nemo" not in name]
PAD = 97


def params_of(case, **more):
    settings = case["settings"]
    if case["sampler"] == "nemotron-ar":
        settings = settings | {"block_length": 1, "cache": None, "alg": "low_confidence"}
    return SamplingParams(
        temperature=settings.get("temperature", 0),
        mode="standard",
        max_tokens=settings["gen_length"],
        block_length=settings["block_length"],
        steps=settings["steps"],
        confidence_threshold=settings["threshold"],
        cache=None if settings["cache"] == "block" else settings["cache"],
        remasking=settings["alg"].replace("confidence_threshold", "low_confidence"),
        top_k=settings.get("top_k") or -1,
        **more,
    )


def check_tokens_and_order(case, updates):
    order = [sorted(commit.offset for commit in r.commits) for u in updates for r in u.records]
    order, expected_order = (list(filter(None, each)) for each in (order, case["unmask_order"]))
    output = updates[-1].outcome
    assert output.prompt_token_ids == case["prompt_ids"]
    # bd3lm's sampler stops at its end token, so its record may be the shorter.
    assert output.outputs[0].token_ids[: len(case["output_ids"])] == case["output_ids"]
    # The makers finish the last block, where we end once `gen_length` tokens are final.
    assert order and order[: len(expected_order)] == expected_order[: len(order)]


def cases_alone():
    """The first case of each kind is short, since the mixed batch checks all of them."""
    seen = set()
    for name, case in CASES:
        settings = case["settings"]
        kind = name, case["sampler"], settings["cache"], settings["alg"], not settings["threshold"]
        yield pytest.param(name, case, id=case["id"], marks=[pytest.mark.long] * (kind in seen))
        seen.add(kind)


@pytest.mark.parametrize(("name", "case"), list(cases_alone()))
def test_a_case_alone_matches_in_tokens_and_in_the_order_of_commits(models, name, case):
    add(core := core_on(models(name)), case["messages"], params_of(case, ignore_eos=True))
    check_tokens_and_order(case, finish(core))


@pytest.mark.parametrize("name", [*TRAINED, *RECORDED])
def test_all_cases_match_in_one_mixed_batch(models, name):
    core, cases = core_on(models(name), max_batch_size=128), reference(name)["cases"]
    whole = [add(core, case["messages"], params_of(case, ignore_eos=True)) for case in cases]
    stopped = [add(core, case["prompt_ids"], params_of(case)) for case in cases]
    updates = defaultdict(list)
    for update in finish(core):
        updates[update.request].append(update)
    for case, full, cut in zip(cases, whole, stopped, strict=True):
        check_tokens_and_order(case, updates[full])
        output = updates[cut][-1].outcome
        assert output.outputs[0].text == case["text"]
        assert output.metrics.forward_passes <= case["forward_passes"]


def packed_logits(model, sequences, masks, **traits):
    ids, lengths = np.concatenate(sequences), [len(sequence) for sequence in sequences]
    rows, pool = np.arange(len(ids)), model.new_pool(len(ids))
    metadata = sample_metadata(
        [(range(n), n, m) for n, m in zip(lengths, masks, strict=True)], rows
    )
    metadata = replace(metadata, **traits)
    return model.logits(model.hidden_states(ids, rows, metadata, rows, pool)).split(lengths)


@pytest.mark.parametrize("name", [*TRAINED, "tiny-llada2-moe", *WITH_LOGITS])
def test_logits_match_alone_and_packed(engines, name):
    model, entries = engines(name)._core.model, reference(name)["forward"]
    assert isinstance(model.body, FusedBody)
    # The makers pad an end-aligned prompt on the left; we shift the grid instead.
    is_padded = isinstance(model.family.geometry, EndAlignedBlocks)
    pads = [is_padded * next(i for i, t in enumerate(e["input_ids"]) if t != PAD) for e in entries]
    sequences = [entry["input_ids"][pad:] for entry, pad in zip(entries, pads, strict=True)]
    grids = [
        e["block_length"] and BlockMask(e["block_length"], p)
        for e, p in zip(entries, pads, strict=True)
    ]
    together = packed_logits(model, sequences, grids)
    for i, entry in enumerate(entries):
        rows = [position - pads[i] for position in entry["positions"]]
        [alone] = packed_logits(model, [sequences[i]], [grids[i]])
        for logits in (alone, together[i]):
            torch.testing.assert_close(
                logits[rows], torch.tensor(entry["logits"]), atol=1e-4, rtol=0
            )


@pytest.mark.parametrize("name", TRAINED)
def test_the_default_mode_is_accurate_in_few_passes(engines, name):
    prompts = [chat(task["prompt"]) for task in TASKS]
    params = greedy(max_tokens=48, block_length=TRAINED[name])
    fast = engines(name).generate_batch(prompts, params)
    assert all(map(is_right, TASKS, (output.outputs[0].text for output in fast)))
    standard = engines(name).generate_batch(prompts[:12], params.replace(mode="standard"))
    passes = [sum(o.metrics.forward_passes for o in outputs[:12]) for outputs in (fast, standard)]
    assert passes[0] <= passes[1] / 4
