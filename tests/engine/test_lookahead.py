import pytest
import torch

from dfastllm import DFastLLMConfig, DFastLLMEngine, ValidationError
from tests.support.checkpoints import MASK, random_checkpoint
from tests.support.cores import add, check_nothing_is_held, core_on, run, tokens_of
from tests.support.short_forms import all_pairs, long
from tests.support.tiny import TASKS, TRAINED, chat, greedy, is_right


def test_it_equals_a_plain_loop_that_leaves_out_the_same_positions(tmp_path):
    stored = {"model_type": "a2d-llama", "architectures": ["A2DLlamaLMHeadModel"]}
    stock = random_checkpoint(tmp_path / "mdlm", "llama", {}, stored).requires_grad_(False)
    prompt, length, block, lookahead = [5, 6, 7], 30, 4, 5
    config = DFastLLMConfig(model=str(tmp_path / "mdlm"), dtype="float32", threads=1)
    params = greedy(
        mode="standard", max_tokens=length, block_length=block, ignore_eos=True, suffix="ab"
    )
    with DFastLLMEngine(config) as engine:
        whole, short = engine.generate_batch(
            [prompt] * 2, [params, params.replace(lookahead=lookahead)]
        )
        ids = torch.tensor(prompt + [MASK] * length + engine._core.model.tokenizer.encode("ab"))
    end = len(prompt) + length
    for start in range(len(prompt), end, block):
        fed = torch.tensor(
            [p for p in range(len(ids)) if p < start + block + lookahead or p >= end - 1]
        )
        while masked := [p for p in range(start, min(end, start + block)) if ids[p] == MASK]:
            mask = torch.zeros(1, 1, len(fed), len(fed))
            probs = stock(ids[fed][None], mask, fed[None]).logits[0, masked].softmax(1)
            probs[:, [MASK, *range(105, 112)]] = 0
            best = probs.max(1).values.argmax()
            ids[masked[best]] = probs[best].argmax()
    assert tokens_of([short]) == [ids[len(prompt) : end].tolist()] != tokens_of([whole])


@pytest.mark.parametrize(
    ("name", "cache"),
    all_pairs(["tiny-llada", "tiny-dream"], ["none", "prefix", "dual", "vicinity"]),
)
def test_no_cache_fork_or_draft_reads_what_was_left_out(models, name, cache):
    params = greedy(max_tokens=40, block_length=8, lookahead=3, cache=cache, ignore_eos=True, n=2)
    params = params.replace(temperature=1.0, seed=1, max_parallel_tokens=2)
    prompts = [chat("copy 12345"), chat("reverse 123456789")]
    core = core_on(models(name), speculative_depth=2, max_tokens_per_batch=600)
    for layer in core._runner.executor.pool:
        layer.fill_(torch.nan)
    alone = [run(core_on(models(name)), [prompt], params)[0] for prompt in prompts]
    assert tokens_of(run(core, prompts, params)) == tokens_of(alone)
    check_nothing_is_held(core)


@pytest.mark.parametrize(
    ("mode", "fed"), [("standard", 209), ("fast", 209), ("turbo", 138), ("streaming", 209)]
)
def test_it_is_on_only_in_turbo(models, mode, fed):
    core = core_on(models("tiny-llada"))
    add(core, [5] * 9, greedy(mode=mode, max_tokens=200))
    core.step()
    assert core.stats().tokens_fed == fed  # the prompt, a block of 32, 96 more, and the last


@pytest.mark.parametrize(
    ("mode", "whole"), [("fast", [0, 1, 2, 3, 11, 16, 24]), ("turbo", [0, 16])]
)
def test_fast_warms_its_cache_up_and_refreshes_it_more_often_than_turbo(models, mode, whole):
    core, fed = core_on(models("tiny-llada")), []
    params = greedy(mode=mode, max_tokens=32, block_length=16, max_parallel_tokens=1)
    add(core, [5] * 40, params.replace(ignore_eos=True))
    while core.has_work:
        before = core.stats().tokens_fed
        core.step()
        fed.append(core.stats().tokens_fed - before)
    assert [number for number, count in enumerate(fed) if count == 72] == whole


@pytest.mark.parametrize("name", TRAINED)
@pytest.mark.parametrize("stride", [13, long(1)])
def test_fast_loses_nothing_and_turbo_does_no_more_work(models, name, stride):
    passes, fed, tasks = {}, {}, TASKS[::stride]
    for mode in ("fast", "streaming", "turbo"):
        core = core_on(models(name))
        params = greedy(mode=mode, max_tokens=48, block_length=TRAINED[name])
        outputs = run(core, [chat(task["prompt"]) for task in tasks], params)
        texts = [output.outputs[0].text for output in outputs]
        assert mode != "fast" or all(map(is_right, tasks, texts))
        passes[mode] = sum(output.metrics.forward_passes for output in outputs)
        fed[mode] = core.stats().tokens_fed
    assert (passes["turbo"], fed["turbo"]) == (min(passes.values()), min(fed.values()))


def test_a_model_that_never_looks_ahead_refuses_it(models):
    with pytest.raises(ValidationError, match="lookahead needs a full-attention model"):
        add(core_on(models("bd3lm")), [5], greedy(lookahead=8))
