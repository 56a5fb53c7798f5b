"""A model that is split over real processes gives what the whole one gives."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from dfastllm import DFastLLMEngine, ModelLoadError, SamplingParams
from dfastllm.engine.models import hardware, loader
from dfastllm.engine.models.catalog import FAMILIES
from dfastllm.engine.models.detection import base_config, detect_family
from dfastllm.engine.models.loader import load_model
from dfastllm.engine.models.model import build_module
from dfastllm.engine.parallel import group
from dfastllm.engine.parallel.leader import configs_of_ranks
from dfastllm.engine.parallel.shard import Shard, axis_of, possible_splits
from dfastllm.engine.warmup.checks import SamplePass
from dfastllm.engine.weights import reader
from dfastllm.engine.weights.fp8 import Fp8
from tests.engine.test_diffusion_gemma import check_against_transformers, check_two_passes
from tests.engine.test_fine_tunes import lora_for, pair
from tests.engine.test_fp8 import quantized_copy
from tests.engine.test_questions import FEATURES, asking, assert_alike, choices, numbers
from tests.engine.test_references import params_of
from tests.support.checkpoints import random_checkpoint
from tests.support.cores import core_on, tokens_of
from tests.support.full_size import FULL_SIZE
from tests.support.ranks import config_of, logits_of, split_engine
from tests.support.short_forms import long
from tests.support.tiny import chat, greedy, reference

META = torch.device("meta")


def sums_in_a_pass(model):
    SamplePass.of(model, 4).run(model)
    return len(model.leader.rank.collectives.calls)


# One for each base architecture. The second has 2 KV heads for its 4 ranks.
@pytest.mark.parametrize(
    ("name", "num_ranks"),
    [
        ("tiny-llada", 2),
        ("recorded/sdar", 4),
        ("recorded/fast-dllm-v2", 2),
        ("recorded/nemotron", 2),
        ("recorded/sdar-moe", 2),
        ("recorded/llada2.1", 2),
    ],
)
@pytest.mark.parametrize("num_cases", [2, long(None)])
def test_the_tokens_are_the_makers_with_two_sums_in_a_layer(name, num_ranks, num_cases):
    cases = sorted(reference(name)["cases"], key=lambda case: case["forward_passes"])[:num_cases]
    whole = load_model(config_of(name))
    with split_engine(name, num_ranks) as engine:
        prompts = [case["prompt_ids"] for case in cases]
        outputs = engine.generate_batch(prompts, [params_of(c, ignore_eos=True) for c in cases])
        for case, tokens in zip(cases, tokens_of(outputs), strict=True):
            assert tokens[: len(case["output_ids"])] == case["output_ids"]
        model = engine._core.model
        assert model.fingerprint == whole.fingerprint
        torch.testing.assert_close(logits_of(model), logits_of(whole), atol=1e-4, rtol=0)
        assert sums_in_a_pass(model) == 1 + 2 * model.module.config.num_hidden_layers
        assert model.slot_bytes == whole.slot_bytes // min(num_ranks, whole.kv_shapes[0].heads)


def test_features_and_letters_are_those_of_the_whole_model(llada):
    params = asking(**choices(1), **FEATURES)
    with split_engine("tiny-llada") as engine:
        split = engine.generate("copy 12", params)
    assert_alike(numbers(split), numbers(llada.generate("copy 12", params)))


def test_diffusion_gemma_gives_transformers_tokens_with_three_sums_in_a_layer(monkeypatch):
    with split_engine("tiny-diffusion-gemma") as engine:
        check_against_transformers(engine, monkeypatch, "json alice 42", 0)
        model = engine._core.model
        assert sums_in_a_pass(model) == 3 + 3 * model.module.config.num_hidden_layers
        assert [shape.heads for shape in model.kv_shapes] == [1] * len(model.kv_shapes)
        # The tokens alone would not show that a rank lacked the last step's signal.
        for entry in reference("tiny-diffusion-gemma")["forward"]:
            check_two_passes(core_on(model), monkeypatch, entry)


@pytest.mark.parametrize(
    ("base", "architecture", "fields"),
    [
        ("gpt2", "GPT2LMHeadModel", {"num_key_value_heads": 4, "tie_word_embeddings": True}),
        ("llama", "LlamaForCausalLM", {"attention_bias": True, "mlp_bias": True}),
    ],
)
def test_biases_count_once_and_an_odd_vocabulary_is_padded(tmp_path, base, architecture, fields):
    stored = {"model_type": base, "architectures": [architecture]}
    random_checkpoint(folder := tmp_path / base, base, fields | {"vocab_size": 113}, stored)
    tensors = load_file(folder / "model.safetensors")
    biases = {n: torch.randn_like(t) for n, t in tensors.items() if n.endswith("bias")}
    save_file({n: t.clone() for n, t in (tensors | biases).items()}, folder / "model.safetensors")
    with split_engine(folder) as engine:
        expected = logits_of(load_model(config_of(folder)))
        torch.testing.assert_close(logits_of(engine._core.model), expected, atol=1e-4, rtol=0)


def test_every_kind_of_request_gets_the_whole_models_answer(engines):
    prompts = [chat("copy 1234"), chat("copy 1234"), chat("reverse 582"), chat("sort 312")]
    params = [
        SamplingParams(max_tokens=8, block_length=8, seed=1, n=2, top_p=0.9, logprobs=2),
        greedy(block_length=8, mode="standard", repetition_penalty=1.2),
        greedy(block_length=8, regex="[0-9]{3}"),
        greedy(block_length=8, one_of=["123", "321"], probabilities=True),
    ]
    whole = engines("tiny-bd3lm")
    with split_engine("tiny-bd3lm", speculative_depth=4, max_tokens_per_pass=16) as engine:
        answers = [each.generate_batch(prompts, params) for each in (engine, whole)]
        asked = {"continuations": ["12"], "samples": 2, "block_length": 8}
        scores = [each.score(prompts[0], **asked)[0].logprob for each in (engine, whole)]
    assert tokens_of(answers[0]) == tokens_of(answers[1])
    assert scores[0] == pytest.approx(scores[1], abs=1e-4)


@pytest.mark.parametrize(("quantization", "dtype"), [("fp8", "float32"), ("int8", "bfloat16")])
def test_a_quantized_model_is_as_near_to_the_exact_one_when_it_is_split(quantization, dtype):
    name, settings = "tiny-llada2-moe", {"quantization": quantization, "dtype": dtype}
    exact, whole = (logits_of(load_model(config_of(name, **each))) for each in ({}, settings))
    with split_engine(name, **settings) as engine:
        split = logits_of(engine._core.model)
    errors = [(each - exact).norm(dim=1).median() for each in (split, whole)]
    assert 0 < errors[0] < 1.5 * errors[1]


def test_a_split_head_gives_the_logits_of_chosen_tokens(llada):
    token_ids = np.array([0, 7, 55, 56, 57, 104])
    hidden = torch.randn(3, llada._core.model.module.config.hidden_size)
    with split_engine("tiny-llada") as engine:
        actual = engine._core.model.logits(hidden, token_ids)
    torch.testing.assert_close(actual, llada._core.model.logits(hidden)[:, token_ids])


def check_parts(config, num_ranks):
    """Put together, the ranks' weights are the whole model's."""
    whole = load_model(config)
    parts = [load_model(config, Shard(rank, num_ranks)) for rank in range(num_ranks)]
    assert {part.fingerprint for part in parts} == {whole.fingerprint}
    for name, weight in whole.module.state_dict().items():
        own = [part.module.state_dict()[name] for part in parts]
        if axis := axis_of(whole.module, name, weight):
            sections = zip(*(each.chunk(axis.sections, axis.dim) for each in own), strict=True)
            own = [torch.cat([each for section in sections for each in section], axis.dim)]
        for each in own:
            torch.testing.assert_close(each, weight)


@pytest.fixture
def small_pieces(monkeypatch):
    """So that pieces end inside the ranks' parts."""
    monkeypatch.setattr(reader, "_COPY_ELEMENTS", 700)


def test_an_adapter_is_merged_into_each_part(tmp_path, small_pieces):
    layer = "model.layers.1.attention"
    factors = pair(f"{layer}.query_key_value", 128, 64) | pair(f"{layer}.dense", 64, 64)
    check_parts(config_of("tiny-llada2-moe", adapter=str(lora_for(tmp_path / "a", factors))), 2)


@pytest.mark.parametrize(
    "fields", [{}, {"strategy": "block", "block_structure": [24, 20], "block": (24, 20)}]
)
def test_each_part_of_an_fp8_checkpoint_gets_its_own_scales(tmp_path, small_pieces, fields):
    quantized_copy("tiny-llada2-moe", tmp_path / "llada2", **fields)
    check_parts(config_of(tmp_path / "llada2"), 2)


def test_a_part_keeps_the_very_values_of_an_fp8_checkpoint(monkeypatch, small_pieces):
    monkeypatch.setattr(Fp8, "has_products", staticmethod(lambda _: True))
    config = config_of("fp8-dynamic")
    whole, part = (load_model(config, s).module.model.layers[0].mlp for s in (None, Shard(1, 2)))
    assert torch.equal(part.up_proj.weight.float(), whole.up_proj.weight[24:].float())
    assert torch.equal(part.up_proj.scales, whole.up_proj.scales[24:])
    assert torch.equal(part.down_proj.weight.float(), whole.down_proj.weight[:, 24:].float())
    assert torch.equal(part.down_proj.scales, whole.down_proj.scales)


@pytest.mark.parametrize("name", FULL_SIZE)
def test_a_rank_has_its_share_of_a_full_size_model(name):
    fields = FULL_SIZE[name][2]
    family = detect_family(fields, name, None)
    arguments = family, base_config(family, fields), META, torch.bfloat16
    whole = build_module(*arguments)
    num_ranks = max(size for size in possible_splits(whole) if size <= 4)
    part = Shard(1, num_ranks).build_module(*arguments)
    assert num_ranks > 1
    assert part.num_parameters() * num_ranks == pytest.approx(whole.num_parameters(), rel=0.02)


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("tiny-llada", {"tensor_parallel": 3}, "split its 4 attention heads: use 1, 2 or 4"),
        ("tiny-diffusion-gemma", {"tensor_parallel": 8}, "use 1, 2 or 4$"),
        ("recorded/modernbert-chat", {}, "only decoders"),
        ("tiny-llada", {"compile": True}, "--compile does not work with --tensor-parallel"),
        ("tiny-llada", {"device": "cpu,cpu,cpu"}, "a device for each rank"),
        ("tiny-llada", {"max_tokens_per_batch": 10**12}, "lower --max-tokens-per-batch"),
    ],
)
def test_a_split_that_cannot_work_is_refused_before_any_process_starts(
    monkeypatch, name, settings, cause
):
    monkeypatch.delattr(group, "start_process")
    monkeypatch.delattr(loader, "load_weights")
    with pytest.raises(ModelLoadError, match=cause):
        DFastLLMEngine(config_of(name, **{"tensor_parallel": 2} | settings))


def test_kv_heads_must_be_shared_out_or_repeated_evenly():
    fields = {"model_type": "llama", "hidden_size": 96, "intermediate_size": 36}
    fields |= {"num_attention_heads": 24, "num_key_value_heads": 3, "num_hidden_layers": 1}
    family = FAMILIES["autoregressive"]
    module = build_module(family, base_config(family, fields), META, torch.float32)
    assert possible_splits(module) == [1, 3, 6, 12]


@pytest.mark.parametrize(
    ("device", "expected"),
    [
        ("auto", ["cuda:0", "cuda:1"]),
        ("cuda:2", ["cuda:2", "cuda:3"]),
        ("cuda:3,cuda:0", ["cuda:3", "cuda:0"]),
        ("cuda:3", "needs 2 GPUs, and from cuda:3 on this machine has 1"),
        ("cuda:1,cuda:1", "a device for each rank"),
        ("cuda:1,cpu", "CUDA GPUs only"),
    ],
)
def test_each_rank_gets_a_gpu_of_its_own(monkeypatch, device, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.distributed, "is_backend_available", lambda _: True)
    config = config_of("tiny-llada", device=device, tensor_parallel=2)
    if isinstance(expected, list):
        assert [each.device for each in configs_of_ranks(config)] == expected
    else:
        with pytest.raises(ModelLoadError, match=expected):
            configs_of_ranks(config)


def test_a_model_that_does_not_fit_is_told_the_smallest_split_that_would(monkeypatch, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(FULL_SIZE["LLaDA-8B-Instruct"][2]))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    monkeypatch.setattr(hardware, "free_memory", lambda _: 8e9)
    config = config_of(tmp_path, device="cuda", dtype="bfloat16")
    for shard, start in ((None, "it needs 16.0"), (Shard(0, 2), "each rank needs 8.0")):
        with pytest.raises(ModelLoadError, match=f"{start} GB.*--tensor-parallel 4, which"):
            load_model(config, shard)
