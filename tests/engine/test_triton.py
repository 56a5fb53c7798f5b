"""Our kernels: attention's tokens in Triton's interpreter, and all compiled for each card."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from dfastllm import DFastLLMConfig, DFastLLMEngine, ModelLoadError
from dfastllm.engine.kernels.triton_attention import cut_into_tiles, tile_shapes
from dfastllm.engine.models.geometry import BlockMask
from dfastllm.engine.warmup.checks import sample_metadata
from tests.engine.test_references import params_of
from tests.support.cores import core_on, params_for, run, tokens_of
from tests.support.tiny import LLADA, reference
from tests.support.tools import ROOT

if sys.platform != "linux":
    pytest.skip("Triton is built only for Linux", allow_module_level=True)

from dfastllm.engine.kernels.triton_attention import TritonAttention
from dfastllm.engine.models import hardware


@pytest.mark.parametrize(
    "name", ["tiny-llada", "tiny-bd3lm", "recorded/sdar", "recorded/modernbert-chat"]
)
def test_it_gives_the_makers_tokens(models, name):
    case = min(reference(name)["cases"], key=lambda each: each["forward_passes"])
    core = core_on(replace(models(name), attention=TritonAttention))
    [tokens] = tokens_of(run(core, [case["prompt_ids"]], params_of(case, ignore_eos=True)))
    assert tokens[: len(case["output_ids"])] == case["output_ids"]


def test_it_can_be_asked_for_by_name_and_runs_a_causal_model(models):
    folder, params = models("causal").name, params_for("causal", max_tokens=4)
    config = DFastLLMConfig(model=folder, dtype="float32", threads=1, attention_backend="triton")
    with DFastLLMEngine(config) as engine:
        assert engine._core.model.attention is TritonAttention
        outputs = engine.generate_batch([[5, 6, 7], [8] * 40], params)
    assert tokens_of(outputs) == tokens_of(
        run(core_on(models("causal")), [[5, 6, 7], [8] * 40], params)
    )


@pytest.mark.parametrize(
    ("dtype", "interpret", "cause"),
    [("bfloat16", "1", "multiplies bfloat16 wrongly"), ("float32", "0", "needs a CUDA GPU")],
)
def test_asked_for_where_it_cannot_run_it_is_an_error(monkeypatch, dtype, interpret, cause):
    monkeypatch.setenv("TRITON_INTERPRET", interpret)
    with pytest.raises(ModelLoadError, match=f"--attention-backend triton cannot run.*{cause}"):
        DFastLLMEngine(DFastLLMConfig(model=LLADA, dtype=dtype, attention_backend="triton"))


def test_a_t4_runs_the_kernels_that_multiply_no_matrices(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    numbers = SimpleNamespace(device=torch.device("cuda"))
    assert hardware.capability(numbers.device) == (7, 5)
    with pytest.raises(ValueError, match=r"compute capability 8\.0"):
        hardware.capability_for_products(numbers, numbers)


def useful_share(batch, group, dim):
    metadata = sample_metadata(batch, np.arange(sum(length for _, length, _ in batch)))
    done = sum(
        int((-((tiles[:, 3] - tiles[:, 4]) // shape.keys)).sum())
        * shape.keys
        * shape.rows
        * shape.dim
        for shape, tiles in cut_into_tiles(metadata, group, None, tile_shapes(dim))
    )
    return int(metadata.key_ends.sum()) * group * dim / done


def test_most_of_its_arithmetic_is_useful_on_sdar():
    """SDAR-8B: 256 sequences on their way from 128 tokens to 384, and a prompt of 4,096."""
    blocks = BlockMask(4)
    lengths = [132 + 4 * (row % 64) for row in range(256)]
    step = [(range(n - (8 if row % 3 == 0 else 4), n), n, blocks) for row, n in enumerate(lengths)]
    assert useful_share(step, group=4, dim=128) == pytest.approx(0.89, abs=0.01)
    assert useful_share([(range(4096), 4096, blocks)], group=4, dim=128) > 0.98


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("flags", "kilobytes"),
    [
        pytest.param(["--short"], {"89": 99}, id="short"),
        pytest.param([], {"75": 64, "80": 163, "89": 99, "90": 227}, marks=pytest.mark.long),
    ],
)
def test_every_form_compiles_within_each_cards_shared_memory(flags, kilobytes):
    variables = os.environ | {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"}
    variables["TRITON_CACHE_DIR"] = str(ROOT / "build/triton")  # keyed by source and compiler
    variables.pop("COVERAGE_PROCESS_START", None)  # tracing slows the compiler
    command = [sys.executable, "-m", "tests.support.compile_kernels", *flags, *kilobytes]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=variables)
    assert done.returncode == 0, done.stderr
    assert "FP_FUSION" not in done.stderr  # Triton warns of a launch that leaves it unsaid
    forms = json.loads(done.stdout)
    for card, most in kilobytes.items():
        assert 0 < max(forms[card].values()) <= most * 1024, (card, forms[card])
