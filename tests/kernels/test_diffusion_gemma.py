"""DiffusionGemma with every fast path of a GPU, against what its makers' code gave."""

from dataclasses import replace

import pytest
import torch

from dfastllm import DFastLLMConfig, SamplingParams
from dfastllm.engine.kernels import triton_sampling
from dfastllm.engine.models.loader import load_model
from dfastllm.engine.runner import sampler
from tests.kernels.test_engine import ALWAYS, as_on_a_gpu, in_this_process, load  # noqa: F401
from tests.support.cores import core_on, run, step_twice_on_the_recorded_canvas
from tests.support.kernels import DEVICE, IS_GPU, needs_fp8
from tests.support.tiny import FIXTURES, chat, reference

pytestmark = [
    pytest.mark.usefixtures("in_this_process"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # NumPy's, in the interpreter
]
NAME = "tiny-diffusion-gemma"
KERNELS = ALWAYS | {"Expert kernel", "Sampling kernel"}
# The interpreter takes milliseconds for each token, and most of them in attention.
QUICK = {} if IS_GPU else {"attention_backend": "plain", "max_tokens_per_pass": 256}


def test_the_logits_of_a_first_and_a_self_conditioned_pass_are_the_makers(monkeypatch, caplog):
    core, on = load(NAME, **QUICK)
    assert on >= {"Layer kernels", "Expert kernel", "Sampling kernel"} and not caplog.text
    entry, seen, real = reference(NAME)["forward"][0], [], triton_sampling.renoise
    monkeypatch.setattr(triton_sampling, "renoise", lambda *a: seen.append(a[0]) or real(*a))
    step_twice_on_the_recorded_canvas(core, entry)
    for logits, name in zip(seen, ("first", "second"), strict=True):
        actual = core.model.capped(logits.clone())[entry["positions"]].cpu()
        expected = torch.tensor(entry["logits"][name])
        torch.testing.assert_close(actual, expected, atol=1 if IS_GPU else 2e-4, rtol=0)


@needs_fp8
def test_every_path_passes_its_comparison_in_fp8(caplog):
    _, on = load(NAME, quantization="fp8")
    assert on >= KERNELS | {"fp8 products"} and not caplog.text


@pytest.mark.long
@pytest.mark.parametrize("quantization", [None] * IS_GPU + [pytest.param("fp8", marks=needs_fp8)])
def test_every_path_is_on_and_the_answer_is_right(caplog, quantization):
    core, on = load(NAME, quantization=quantization)
    assert on >= KERNELS | ({"fp8 products"} if quantization else set()) and not caplog.text
    [output] = run(core, [chat("copy 582")], SamplingParams(max_tokens=4, seed=0))
    assert output.outputs[0].text == "582"


def test_seeded_draws_are_those_of_the_plain_path(monkeypatch):
    plain = load_model(DFastLLMConfig(model=str(FIXTURES / NAME), device=DEVICE))
    params = SamplingParams(max_tokens=8, seed=1, ignore_eos=True, steps_per_block=3)
    each = [params, params.replace(temperature=20), params.replace(top_k=5, temperature=20)]
    draws, real = {True: [], False: []}, sampler._fetch
    for is_fused, own in draws.items():

        def fetch(*arguments, own=own):
            own.extend((sampled := real(*arguments)).draws.tolist())
            return sampled

        monkeypatch.setattr(sampler, "_fetch", fetch)
        run(core_on(replace(plain, fuses_renoising=is_fused)), [chat("hello")] * 3, each)
    assert draws[True] == draws[False] and len(set(draws[True])) > 15


def test_a_sampling_kernel_that_draws_other_tokens_is_left_out(monkeypatch, caplog):
    def renoise(logits, cap, settings, bans, noise, dtype, real=triton_sampling.renoise):
        return real(logits, cap, settings, bans, noise.flip(1), dtype)

    monkeypatch.setattr(triton_sampling, "renoise", renoise)
    core, on = load(NAME, **QUICK)
    assert "Sampling kernel" not in on and not core.model.fuses_renoising
    assert "Sampling kernel cannot be used" in caplog.text
