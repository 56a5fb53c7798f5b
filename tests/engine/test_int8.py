"""`--quantization int8`: how it is stored, and the products that a CPU makes of it."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dfastllm import DFastLLMConfig
from dfastllm.engine.core import EngineCore
from dfastllm.engine.kernels.comparison import random_tensor, row_errors
from dfastllm.engine.models.loader import load_model
from dfastllm.engine.warmup.checks import WarmUp
from dfastllm.engine.weights import int8
from dfastllm.engine.weights.formats import QuantizedLinear
from dfastllm.engine.weights.int8 import InputQuantizer, Int8Linear
from tests.engine.test_encoders import MODERNBERT, REVIEWS, SENTIMENT
from tests.engine.test_references import packed_logits
from tests.support.checkpoints import random_checkpoint, small_copy
from tests.support.cores import core_on, run
from tests.support.short_forms import long
from tests.support.tiny import FIXTURES, LLADA, TASKS, chat, greedy, is_right

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def config(model=LLADA, **settings):
    settings = {"dtype": "float32", "quantization": "int8", "threads": 1} | settings
    return DFastLLMConfig(model=str(model), **settings)


def load(model=LLADA, **settings):
    warm_up = WarmUp(config(model, **settings))
    return EngineCore.load(warm_up.config, warm_up), warm_up.outcomes["int8 products"]


def layer_for(weight, bias, rows):
    quantizer = InputQuantizer(rows.mean(0), rows.std(0), weight.norm(dim=0))
    return Int8Linear(weight, bias, quantizer)


@settings(max_examples=20)
@given(
    tokens=st.integers(1, 70),
    width=st.sampled_from([8, 48, 576, 776]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
)
def test_a_few_huge_channels_do_not_erase_the_others(tokens, width, dtype):
    weight, bias = random_tensor("cpu", dtype, 40, width) / 8, random_tensor("cpu", dtype, 40)
    rows = random_tensor("cpu", torch.float32, 50 + tokens, width)
    rows[:, 3], rows[:, 5] = 300 * rows[:, 3], 200 + rows[:, 5]
    weight[:, [3, 5]] /= 300
    layer, hidden = layer_for(weight.float(), bias, rows[:50]), rows[50:].to(dtype)
    actual = layer(hidden)
    expected = torch.nn.functional.linear(hidden.float(), weight.float(), bias.float())
    assert actual.dtype == dtype and row_errors(actual, expected).max() < 0.03


def test_a_token_is_rounded_by_itself_and_a_broken_one_stays_broken():
    rows = random_tensor("cpu", torch.float32, 20, 64)
    layer = layer_for(random_tensor("cpu", torch.float32, 8, 64), None, rows)
    alone = layer(rows[:1])
    rows[1], rows[2, 7], rows[3, 7] = 1e6 * rows[1], torch.nan, torch.inf
    together = layer(rows)
    torch.testing.assert_close(together[:1], alone)
    assert not together[2:4].isfinite().any() and together[4:].isfinite().all()


def test_two_neighbouring_weights_never_overflow_16_bits():
    quantizer = InputQuantizer(torch.zeros(256), torch.ones(256), torch.ones(256))
    values = quantizer.weight_for(random_tensor("cpu", torch.float32, 2000, 256)).values.int()
    assert 255 * values.view(-1, 2).sum(1).abs().max() < 2**15 and values.abs().max() > 100


@pytest.mark.parametrize("name", ["tiny-llada2-moe", "tiny-dream", "tiny-diffusion-gemma", "gpt2"])
def test_every_kind_of_matrix_is_stored_and_multiplied_in_int8_and_stays_close(tmp_path, name):
    folder = FIXTURES / name
    if name == "gpt2":
        stored = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}
        fields = {"initializer_range": 0.1, "num_key_value_heads": 4}
        random_checkpoint(folder := tmp_path / name, name, fields, stored)
    exact, small = (load_model(config(folder, quantization=each)) for each in (None, "int8"))
    core, path = load(folder)

    def matrices(model):
        kept = ("embed", "wte", "wpe", "gate.weight", "router", "scales")
        weights = model.module.base_model.named_parameters()
        return [w for key, w in weights if w.dim() > 1 and not any(word in key for word in kept)]

    assert {weight.dtype for weight in matrices(small)} == {torch.int8}
    assert path.is_on and not matrices(core.model)  # oneDNN holds them all
    expected, *others = (
        packed_logits(model, [list(range(40))], [None])[0] for model in (exact, small, core.model)
    )
    assert all(0 < row_errors(actual, expected).median() < 0.05 for actual in others)
    [output] = run(core, [[5]], greedy(ignore_eos=True, max_tokens=16))
    assert len(output.outputs[0].token_ids) == 16


def test_a_trained_model_is_still_accurate():
    core, path = load()
    prompts = [chat(task["prompt"]) for task in TASKS]
    outputs = run(core, prompts, greedy(max_tokens=48, block_length=16))
    right = sum(is_right(t, o.outputs[0].text) for t, o in zip(TASKS, outputs, strict=True))
    assert path.is_on and right >= 196


def saturating(real):
    return lambda layer, values: real(layer, values).clamp(max=0.5)


@pytest.mark.parametrize(
    ("owner", "name", "spoil", "reason"),
    [
        (Int8Linear, "_product", saturating, "product is not exact"),
        (int8, "_ROUNDING_OFFSET", lambda offset: offset + 9, "differs from the plain path"),
    ],
)
def test_products_that_give_other_numbers_are_not_used(
    monkeypatch, caplog, owner, name, spoil, reason
):
    monkeypatch.setattr(owner, name, spoil(getattr(owner, name)))
    core, path = load()
    assert not path.is_on and reason in path.reason and "weights are expanded" in caplog.text
    assert type(core.model.module.model.layers[0].self_attn.q_proj) is QuantizedLinear
    assert run(core, [chat("copy 123")], greedy())[0].outputs[0].text == "123"


def test_random_weights_are_the_same_when_they_are_read_again():
    assert load(random_weights=True)[1].is_on


@pytest.mark.parametrize("is_small", [True, long(False)])
def test_modernbert_keeps_its_labels_and_their_probabilities(engines, tmp_path, is_small):
    name = str(small_copy(MODERNBERT, tmp_path)) if is_small else MODERNBERT
    core, path = load(name)
    params = SENTIMENT.replace(probabilities=True)
    pairs = run(core, REVIEWS, params), engines(name).generate_batch(REVIEWS, params)
    small, exact = (
        torch.tensor([each.outputs[0].probabilities["positive"] for each in outputs])
        for outputs in pairs
    )
    # Each version of transformers draws other random weights, whose gap is around 0.02.
    assert path.is_on and 0 < (small - exact).abs().mean() < (0.04 if is_small else 0.02)
    assert ((small > 0.5) == (exact > 0.5))[(exact - 0.5).abs() > 0.05].all()


def test_smollm2_does_not_overflow_float16():
    core = core_on(load_model(config(SMOL, dtype="float16")))
    [output] = run(core, ["The capital of France is"], greedy(max_tokens=1))
    assert output.outputs[0].text == " Paris"
