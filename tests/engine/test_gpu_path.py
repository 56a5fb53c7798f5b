"""What a GPU would run, checked without one: on the meta device, and with a stand-in kernel."""

import sys
from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dfastllm import DFastLLMConfig
from dfastllm.engine.kernels import varlen
from dfastllm.engine.kernels.attention import PlainAttention
from dfastllm.engine.kernels.batched import BatchedAttention
from dfastllm.engine.kernels.fused_layers import FusedBody
from dfastllm.engine.kernels.layer_ops import LayerOps
from dfastllm.engine.kernels.linear import cuda_product
from dfastllm.engine.kernels.varlen import VarlenAttention
from dfastllm.engine.models.catalog import SDAR
from dfastllm.engine.models.detection import base_config
from dfastllm.engine.models.model import build_module
from dfastllm.engine.warmup.checks import SamplePass, WarmUp
from dfastllm.engine.warmup.startup import with_fast_paths
from dfastllm.engine.weights.formats import Quantizer
from dfastllm.engine.weights.fp8 import Fp8, fp8_linears
from tests.engine.test_references import params_of
from tests.engine.test_warm_up import backend_for
from tests.support.cores import add, core_on, run, tokens_of
from tests.support.full_size import FULL_SIZE
from tests.support.short_forms import long
from tests.support.tiny import TRAINED, greedy, reference
from tests.support.varlen import documented_varlen

needs_varlen = pytest.mark.skipif(not varlen.IS_AVAILABLE, reason="this torch is too old")
META = torch.device("meta")
EVERY_OPTION = [
    greedy(),
    greedy(temperature=0.7, top_p=0.9, top_k=5, logprobs=3, n=2),
    greedy(mode="standard", remasking="entropy", repetition_penalty=1.2),
    greedy(mode="turbo", remasking="topk_margin", presence_penalty=0.5),
    greedy(regex="[ -~]+", temperature=0.5),
]


class Launches(TorchDispatchMode):
    """Lists the operations on the device. Any that needs a value raises, except a transfer."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operation, _, args=(), kwargs=None):
        kwargs = kwargs or {}
        is_meta = [t.is_meta for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        if any(is_meta) and torch.device("cpu") in [*args, kwargs.get("device")]:
            self.names.append("transfer")
            return torch.ones(args[0].shape, dtype=args[0].dtype)
        # Meta lets some of these through, where a GPU would not. A lone number may be on the host.
        tensors = [
            t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor) and t.dim()
        ]
        assert len({t.device for t in tensors}) <= 1, f"{operation} mixes devices"
        result = operation(*args, **kwargs)
        if not operation.is_view and (any(is_meta) or getattr(result, "is_meta", False)):
            self.names.append(str(operation))
        return result


def on_meta(model, kernel):
    config = type(model.module.config).from_dict(model.module.config.to_dict())
    module = build_module(model.family, config, torch.device("meta"), torch.bfloat16)
    if any(name.endswith(".experts") for name, _ in module.named_modules()):
        module.set_experts_implementation("grouped_mm")
    return replace(
        model, module=module, body=FusedBody(module, LayerOps(), merge=True), attention=kernel
    )


def launches_of_two_steps(model, copies):
    core = core_on(model, max_batch_size=256, max_tokens_per_batch=20_000, prefix_reuse=False)
    core._runner.executor.is_async = False
    for row, params in enumerate(EVERY_OPTION * copies):
        add(core, [5] * (9 + row % 7), params.replace(block_length=8, max_parallel_tokens=1))
    steps = []
    for _ in range(2):
        with Launches() as launches:
            updates = core.step()
        assert [bool(u.records) and not u.outcome for u in updates] == [True] * 5 * copies
        steps.append(launches.names)
    return steps


@needs_varlen
@pytest.mark.parametrize("name", [*TRAINED, "tiny-llada2-moe"])
def test_a_step_has_one_transfer_and_as_many_launches_whatever_the_batch(engines, name):
    model = on_meta(engines(name)._core.model, VarlenAttention)
    few, many = (launches_of_two_steps(model, copies) for copies in (1, 20))
    for small, large in zip(few, many, strict=True):
        assert Counter(small) == Counter(large)
        assert large.index("transfer") == len(large) - 1
        assert sum("varlen" in each for each in large) == model.module.config.num_hidden_layers
        assert any("grouped_mm" in each for each in large) == ("moe" in name)


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is built only for Linux")
@pytest.mark.parametrize(("quantization", "expected"), [(None, 10), ("fp8", 11)])
def test_a_layer_of_sdar_takes_at_most_12_launches(llada, monkeypatch, quantization, expected):
    from dfastllm.engine.kernels import triton_layers
    from dfastllm.engine.kernels.triton_attention import TritonAttention
    from dfastllm.engine.models import hardware
    from tests.support.kernels import intercepting_launches

    def count(layers):
        fields = FULL_SIZE["SDAR-8B-Chat"][2] | {"num_hidden_layers": layers}
        module = build_module(SDAR, base_config(SDAR, fields), META, torch.bfloat16)
        if quantization:
            quantize = Quantizer(module, META, Fp8())
            for weight in list(module.parameters()):
                quantize(weight, None)
        model = replace(llada._core.model, module=module, attention=TritonAttention)
        for linear in fp8_linears(model):
            linear.quantize = triton_layers.quantize_rows
        model = replace(model, body=FusedBody(module, triton_layers.TritonOps(), merge=True))
        sample = SamplePass.of(model, 20)  # a block and a prompt, which have a tile shape each
        with Launches() as seen, intercepting_launches(lambda *_: seen.names.append("Triton")):
            model.hidden_states(*sample, model.new_pool(20))
        return sum("empty" not in name for name in seen.names)

    monkeypatch.setattr(hardware, "capability", lambda _: (9, 0))
    assert count(3) - count(2) == expected


def test_a_gpus_head_gives_float32_logits():
    hidden, weight = (torch.empty(rows, 8, device=META, dtype=torch.bfloat16) for rows in (3, 5))
    with torch.inference_mode(), Launches() as launches:
        logits = cuda_product(hidden, weight)
    assert (logits.dtype, logits.shape) == (torch.float32, (3, 5))
    assert "aten.mm.dtype" in launches.names


def test_a_host_tensor_among_device_ones_is_noticed():
    on_device, on_host = torch.zeros(2, 2, device="meta"), torch.zeros(2, 2, dtype=torch.long)
    with pytest.raises(AssertionError, match="mixes devices"), Launches():
        on_device.gather(1, on_host)


def test_the_count_of_launches_notices_a_loop_over_sequences(llada):
    model = on_meta(llada._core.model, PlainAttention)
    few, many = (launches_of_two_steps(model, copies) for copies in (1, 2))
    assert len(many[0]) > len(few[0])


@pytest.mark.parametrize("name", TRAINED)
@pytest.mark.parametrize("stride", [3, long(1)])
def test_the_fused_kernels_layout_gives_the_reference_tokens(engines, monkeypatch, name, stride):
    monkeypatch.setattr(varlen, "varlen_attn", documented_varlen)
    model, cases = engines(name)._core.model, reference(name)["cases"][::stride]
    outputs = run(
        core_on(replace(model, attention=VarlenAttention)),
        [case["prompt_ids"] for case in cases],
        [params_of(case, ignore_eos=True) for case in cases],
    )
    for case, tokens in zip(cases, tokens_of(outputs), strict=True):
        assert tokens[: len(case["output_ids"])] == case["output_ids"]


def ignoring_the_band(*args, **options):
    return documented_varlen(*args, **options | {"window_size": (-1, -1)})


@needs_varlen
@pytest.mark.parametrize(
    ("kernel", "expected", "reason"),
    [
        (documented_varlen, VarlenAttention, None),
        (ignoring_the_band, BatchedAttention, "differs from the plain path"),
        (varlen.varlen_attn, BatchedAttention, "CPU"),
    ],
)
def test_warm_up_takes_the_fused_kernel_only_if_it_is_right(
    llada, monkeypatch, caplog, kernel, expected, reason
):
    monkeypatch.setattr(varlen, "varlen_attn", kernel)
    assert backend_for(llada, "torch", is_cuda=True) is expected
    assert reason in caplog.text if reason else not caplog.text


def test_warm_up_takes_the_grouped_product_only_if_it_is_right(engines, monkeypatch, caplog):
    from transformers.integrations import moe

    from dfastllm.engine.models.loader import load_model

    def implementation():
        config = DFastLLMConfig(model=engines("tiny-llada2-moe").config.model, dtype="float32")
        return with_fast_paths(
            load_model(config), WarmUp(config)
        ).module.config._experts_implementation

    assert implementation() == "grouped_mm"
    real = moe._grouped_linear
    monkeypatch.setattr(moe, "_grouped_linear", lambda *a, **k: real(*a, **k) * 2)
    assert implementation() == "eager"
    assert "experts run one at a time" in caplog.text
