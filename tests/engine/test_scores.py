import math
import statistics
from itertools import permutations

import pytest

from dfastllm import DFastLLMConfig, DFastLLMEngine, ValidationError
from dfastllm.api.scores import ScoreParams, read_score
from dfastllm.broker.wire import RequestMessage, decode_progress, encode_progress
from dfastllm.engine.models.loader import load_model
from tests.support.checkpoints import MASK, dense_probs, random_checkpoint
from tests.support.cores import add, core_on, finish, run, step
from tests.support.tiny import FIXTURES, TRAINED, chat, greedy

PROMPT, TEXT = [5, 9, 2, 44, 7], [11, 3, 60, 3]
# The base, the stored type and architecture, the shift, and the block of each position.
FAMILIES = {
    "mdlm": ("llama", "a2d-llama", "A2DLlamaLMHeadModel", 0, None),
    "dream": ("qwen2", "Dream", "DreamModel", 1, None),
    "sdar": ("qwen3", "sdar", "SDARForCausalLM", 0, lambda position: position // 4),
    "causal": ("qwen2", "qwen2", "Qwen2ForCausalLM", 1, lambda position: position),
}


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    base, model_type, architecture, shift, block_of = FAMILIES[request.param]
    folder = tmp_path_factory.mktemp("scores") / request.param
    stored = {"model_type": model_type, "architectures": [architecture], "mask_token_id": MASK}
    stock = random_checkpoint(folder, base, {"initializer_range": 0.2}, stored)
    with DFastLLMEngine(DFastLLMConfig(model=str(folder), dtype="float32", threads=1)) as engine:
        yield engine, stock, shift, block_of


def over_all_orders(stock, shift, block_of, text):
    """The chain rule, averaged over every order within each block."""
    ids, total = PROMPT + text, 0
    blocks = {}
    for position in range(len(PROMPT), len(ids)):
        blocks.setdefault(block_of(position) if block_of else 0, []).append(position)
    for block in blocks.values():
        padding = [MASK] * (-(block[-1] + 1) % 4 if block_of and not shift else 0)
        sums = []
        for order in permutations(block):
            known = [MASK if p in block else ids[p] for p in range(block[-1] + 1)] + padding
            sums.append(0)
            for position in order:
                sums[-1] += math.log(
                    dense_probs(stock, known, block_of)[position - shift, ids[position]]
                )
                known[position] = ids[position]
        total += statistics.mean(sums)
    return total


def test_short_texts_equal_full_enumeration(family):
    engine, *model = family
    texts = [TEXT[:1], TEXT[:2], TEXT]
    scores = engine.score(PROMPT, texts)
    assert [score.num_tokens for score in scores] == [1, 2, 4]
    expected = [over_all_orders(*model, text) for text in texts]
    assert [score.logprob for score in scores] == pytest.approx(expected, abs=1e-3)


def test_fewer_samples_are_seeded_and_unbiased_and_more_are_less_noisy(family):
    engine, _, _, block_of = family
    [exact] = engine.score(PROMPT, [TEXT])
    params = [ScoreParams(continuation=TEXT, samples=n, seed=s) for n in (1, 6) for s in range(30)]
    outputs = run(core_on(engine._core.model), [PROMPT] * len(params), params)
    few, more = ([read_score(each).logprob for each in outputs[n : n + 30]] for n in (0, 30))
    once, again = (engine.score(PROMPT, [TEXT], samples=6, seed=3)[0].logprob for _ in range(2))
    assert once == again == pytest.approx(more[3])
    if engine.get_health().family == "autoregressive":
        assert few + more == [pytest.approx(exact.logprob)] * 60
        return
    assert 0 < statistics.stdev(more) < statistics.stdev(few) / 1.5, block_of
    assert abs(statistics.mean(more) - exact.logprob) < 3 * statistics.stdev(more) / 30**0.5


@pytest.mark.parametrize("ids", [[7], PROMPT, [*range(90), *range(38)]], ids=len)
def test_an_echo_is_the_chain_rule_on_a_causal_model_and_refused_elsewhere(family, ids):
    engine, stock, _, block_of = family
    core = core_on(engine._core.model, max_tokens_per_pass=32)
    asked = RequestMessage.decode(RequestMessage(ids, ScoreParams(echo=2)).encode())
    if engine.get_health().family != "autoregressive":
        with pytest.raises(ValidationError, match="echo with logprobs needs a causal model"):
            run(core, [ids], asked.params)
        return
    [output] = run(core, [ids], asked.params)
    first, *rest = output.outputs[0].logprobs
    assert output.prompt_token_ids == output.outputs[0].token_ids == ids
    assert (first.token_id, first.logprob, first.top) == (ids[0], 0, [])
    for entry, expected in zip(rest, dense_probs(stock, ids, block_of).log()[:-1], strict=True):
        assert entry.logprob == pytest.approx(expected[entry.token_id].item(), abs=1e-3)
        best = [token for token in expected.topk(2).indices.tolist() if token < 105]
        assert [top.token_id for top in entry.top] == best


def test_nemotron_echoes_what_it_would_write_causally(models):
    core = core_on(models("recorded/nemotron"))
    params = greedy(max_tokens=4, block_length=1, logprobs=0, ignore_eos=True)
    [written] = run(core, [PROMPT], params)[0].outputs
    [echo] = run(core, [PROMPT + written.token_ids], ScoreParams(echo=0))[0].outputs
    expected = [entry.logprob for entry in written.logprobs]
    assert [entry.logprob for entry in echo.logprobs[-4:]] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("samples", [3, 128])
def test_a_score_goes_on_from_any_pass_of_its_log(family, samples):
    core = core_on(family[0]._core.model)
    request = add(core, PROMPT, ScoreParams(continuation=TEXT, samples=samples))
    *_, last = updates = finish(core)
    log = decode_progress(encode_progress(r for update in updates for r in update.records))
    assert len(log) == last.outcome.metrics.forward_passes
    expected = read_score(last.outcome)
    for cut in range(1, len(log) + 1):
        request.restore(log[:cut])
        before = core.stats().forward_passes
        core.add(request)
        score = read_score(finish(core)[-1].outcome)
        assert core.stats().forward_passes - before == len(log) - cut
        assert score.logprob == pytest.approx(expected.logprob, abs=1e-4)
        assert score.is_greedy == expected.is_greedy


def test_urgent_work_waits_for_a_slice_and_not_for_a_whole_score(models):
    model, now = models("tiny-llada"), [0.0]
    params = [ScoreParams(continuation=[token] * 40, samples=120) for token in (11, 12)]
    expected = [read_score(output).logprob for output in run(core_on(model), [PROMPT] * 2, params)]
    core = core_on(model, max_batch_size=2, starvation_seconds=3)
    core.scheduler._clock = lambda: now[0]
    scores = {add(core, PROMPT, each, priority=9): None for each in params}
    arrivals, waits = {}, []
    while None in scores.values():  # a pass takes 0.05 s, a slice 0.2 s, and a score over 6 s
        if round(now[0] * 20) % 4 == 1:
            arrivals[add(core, [1], greedy(max_tokens=1), priority=0)] = now[0]
        now[0] += 0.05
        for update in step(core):
            if update.outcome and update.request in scores:
                scores[update.request] = read_score(update.outcome).logprob
            elif update.outcome:
                waits.append(now[0] - arrivals[update.request])
    assert len(waits) > 20 and max(waits) < 2 * 0.2
    assert list(scores.values()) == pytest.approx(expected, rel=1e-4)


def test_one_token_takes_one_pass(family):
    engine, before = family[0], family[0].get_stats().forward_passes
    engine.score(PROMPT, [TEXT[:1]])
    assert engine.get_stats().forward_passes == before + 1


@pytest.mark.parametrize("name", TRAINED)
def test_the_right_answer_is_likely_and_greedy(engines, name):
    blocks = {"block_length": 8} if name == "tiny-bd3lm" else {}
    right, wrong = engines(name).score(
        chat("copy 123456789"), ["123456789", "123456798"], samples=16, **blocks
    )
    assert (right.is_greedy, wrong.is_greedy) == (True, False)
    assert wrong.logprob < -5 < -1 < right.logprob


@pytest.mark.parametrize(
    ("continuations", "options", "cause"),
    [
        ("abc", {}, "must be a list"),
        ([""], {}, "not empty"),
        ([None], {}, "text or a list of token ids"),
        ([[10**6]], {}, "token ids below"),
        (["a" * 5000], {}, "does not fit"),
        (["a", "a é"], {}, "no token that fits 'é'"),
        (["a"], {"samples": 0}, "samples"),
        (["a"], {"block_length": 4}, "needs a block-causal model"),
    ],
)
def test_bad_input_is_refused(llada, continuations, options, cause):
    with pytest.raises(ValidationError, match=cause):
        llada.score("a", continuations, **options)
    assert llada.score("a", []) == []


@pytest.mark.parametrize("name", TRAINED)
def test_windows_fit_the_context_and_predict_each_token_once(name):
    config = DFastLLMConfig(model=str(FIXTURES / name), max_model_len=21)
    core = core_on(load_model(config))
    text, predicted = "1234567890" * 5, []
    block_length = TRAINED[name] if "bd3lm" in name else None
    with pytest.raises(ValidationError, match="behind the continuation's end"):
        for window in range(len(text)):
            params = ScoreParams(
                continuation=text, samples=1, window=window, block_length=block_length
            )
            request = add(core, "", params)
            finish(core)
            predicted += request.output().outputs[0].token_ids
    assert window > 2 and predicted == request.spec.model.tokenizer.encode(text)
