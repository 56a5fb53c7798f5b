"""The warm-up's comparison of two bodies: what it must catch, and what it must let through."""

from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch

from dfastllm import DFastLLMConfig
from dfastllm.engine.kernels.attention import CONDITIONED_ROLE, UNCONDITIONED_ROLE, current_batch
from dfastllm.engine.kernels.comparison import row_errors
from dfastllm.engine.kernels.fused_layers import FusedBody
from dfastllm.engine.models.loader import load_model
from dfastllm.engine.warmup import checks
from dfastllm.engine.warmup.checks import SamplePass, WarmUp, check_bodies
from dfastllm.engine.warmup.startup import with_fast_paths
from tests.support.full_size import narrow_gemma
from tests.support.tiny import FIXTURES

DIFFERS = "differs from the plain path"


@pytest.fixture(scope="module")
def deep_gemma(tmp_path_factory):
    folder = narrow_gemma(tmp_path_factory.mktemp("gemma"))
    return load_model(DFastLLMConfig(model=folder, random_weights=True, dtype="float32", threads=1))


def with_output(model, change):
    return replace(model, body=lambda *inputs: change(model.body(*inputs), inputs[0]))


def with_batch(model, change):
    def body(*inputs):
        return model.run_body(*inputs, batch=change(current_batch.get()))

    return replace(model, body=body)


def rounding_otherwise(model):
    """Every product's result moves by about the last bit of bfloat16."""
    generator = torch.Generator().manual_seed(0)

    def move(_, __, output):
        return output * (1 + torch.randn(output.shape, generator=generator) / 2**9)

    def body(*inputs):
        with ExitStack() as hooks:
            for layer in model.module.modules():
                if isinstance(layer, torch.nn.Linear):
                    hooks.enter_context(layer.register_forward_hook(move))
            return model.body(*inputs)

    return replace(model, body=body)


def one_row(fill):
    return lambda hidden, _: hidden.index_copy(0, torch.tensor([5]), fill(hidden)[None])


FAULTS = {
    "a row of zeros": one_row(lambda hidden: hidden[5] * 0),
    "a neighbour's row": one_row(lambda hidden: hidden[6]),
    "a row that is a quarter too large": one_row(lambda hidden: hidden[5] * 1.25),
    "a row of NaN": one_row(lambda hidden: hidden[5] * torch.nan),
    "most tokens": lambda hidden, token_ids: hidden * (token_ids % 3 == 0)[:, None],
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("name", ["recorded/sdar", "tiny-llada2-moe"])
def test_a_fault_is_caught(models, name, fault):
    model = models(name)
    assert check_bodies(model, model, 32) == 0
    with pytest.raises(ValueError, match=DIFFERS):
        check_bodies(with_output(model, FAULTS[fault]), model, 32)


def test_rounding_passes_on_a_deep_gemma_where_one_wrong_row_does_not(deep_gemma, monkeypatch):
    sound, sample = rounding_otherwise(deep_gemma), SamplePass.of(deep_gemma, 8)
    assert row_errors(sample.run(sound), sample.run(deep_gemma)).median() > 0.5
    assert check_bodies(sound, deep_gemma, 8) > 0
    monkeypatch.setattr(checks, "_TRIES_WITH_EXPERTS", 3)
    with pytest.raises(ValueError, match=DIFFERS):
        check_bodies(with_output(deep_gemma, FAULTS["a row of zeros"]), deep_gemma, 8)


@pytest.mark.parametrize(
    "change",
    [
        lambda query, cache, scale, window: (query.roll(1, 0), cache, scale, window),
        lambda query, cache, scale, window: (query, cache.flip(1), scale, window),
        lambda query, cache, scale, window: (query, cache, 3.0, window),
        lambda query, cache, scale, window: (query, cache, scale, 1000),
    ],
)
def test_what_a_body_asks_of_attention_is_compared_too(models, change):
    def spoil(batch):
        return batch._replace(backend=lambda *asked: batch.backend(*change(*asked)))

    with pytest.raises(ValueError, match=f"{DIFFERS}|window is 1000"):
        check_bodies(with_batch(models("recorded/sdar"), spoil), models("recorded/sdar"), 32)


def test_a_body_that_ignores_self_conditioning_is_caught(models):
    def forget(batch):
        roles = batch.roles.masked_fill(batch.roles == CONDITIONED_ROLE, UNCONDITIONED_ROLE)
        return batch._replace(roles=roles)

    model = models("tiny-diffusion-gemma")
    with pytest.raises(ValueError, match=DIFFERS):
        check_bodies(with_batch(model, forget), model, 8)


def test_fused_layers_with_one_wrong_row_are_left_out(monkeypatch, caplog):
    real, spoil = FusedBody.__call__, FAULTS["a neighbour's row"]
    monkeypatch.setattr(FusedBody, "__call__", lambda *inputs: spoil(real(*inputs), None))
    config = DFastLLMConfig(model=str(FIXTURES / "recorded/sdar"), dtype="float32")
    assert not isinstance(with_fast_paths(load_model(config), WarmUp(config)).body, FusedBody)
    assert "Fused layers cannot be used" in caplog.text


def test_a_deep_gemma_keeps_its_fused_layers_in_bfloat16(tmp_path, caplog):
    config = DFastLLMConfig(model=narrow_gemma(tmp_path), random_weights=True, dtype="bfloat16")
    assert isinstance(with_fast_paths(load_model(config), WarmUp(config)).body, FusedBody)
    assert "cannot be used" not in caplog.text
