from functools import cache

import pytest

from dfastllm.engine.kernels import comparison
from tests.support.checkpoints import copy_checkpoint, random_checkpoint, small_copy
from tests.support.tool_models import tool_checkpoint


@pytest.fixture(autouse=True)
def short_comparisons(monkeypatch, request):
    """Timing layouts is a third of a real model's start, and each must give the same answers."""
    if request.path.name != "test_head.py":  # which tests the choice itself
        monkeypatch.setattr(comparison, "_COMPARED_ROUNDS", 1)


@pytest.fixture(scope="session")
def models(engines, tmp_path_factory):
    """A model of each attention pattern. The random ones make any wrong key change a token."""
    folder = tmp_path_factory.mktemp("models")
    for name, base, model_type, architecture in [
        ("causal", "qwen2", "qwen2", "Qwen2ForCausalLM"),
        ("shifted", "qwen2", "Fast_dLLM_Qwen", "Fast_dLLM_QwenForCausalLM"),
        ("bd3lm", "llama", "a2d-llama", "A2DLlamaLMHeadModel"),
    ]:
        stored = {"model_type": model_type, "architectures": [architecture]}
        stored |= {"bd_size": 8} if name == "shifted" else {}
        stored |= {"block_size": 32} if name == "bd3lm" else {}
        random_checkpoint(folder / name, base, {"max_position_embeddings": 256}, stored)
    copy_checkpoint("tiny-llada2-moe", folder / "LLaDA2.1")
    return lambda name: (
        engines(name if name.startswith(("tiny", "recorded")) else str(folder / name))._core.model
    )


@pytest.fixture(scope="session")
def small(engines, tmp_path_factory):
    """Returns an engine with a hub model's tokenizer, for tests that need none of its knowledge."""
    folder = tmp_path_factory.mktemp("small")
    return cache(lambda name: engines(str(small_copy(name, folder / name))))


@pytest.fixture(scope="session")
def knowing(engines, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    return cache(lambda name: engines(str(tool_checkpoint(folder / name, name)))._core.model)
