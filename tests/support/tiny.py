"""The tiny checkpoints, their references and their tasks."""

import json
from pathlib import Path

from dfastllm import SamplingParams

FIXTURES = Path(__file__).parent.parent / "fixtures"
LLADA = str(FIXTURES / "tiny-llada")
TRAINED = {"tiny-llada": 16, "tiny-dream": 48, "tiny-bd3lm": 8}  # with the block length to use
RECORDED = sorted(f"recorded/{path.name}" for path in (FIXTURES / "recorded").iterdir())
TASKS = [json.loads(line) for line in (FIXTURES / "tasks.jsonl").read_text().splitlines()]


def chat(text):
    return [{"role": "user", "content": text}]


def greedy(**fields):
    return SamplingParams(**{"temperature": 0, "max_tokens": 16, **fields})


def slow(tokens=48, **fields):
    """One pass for each token, so that there is time to interfere."""
    return greedy(
        **{
            "mode": "standard",
            "max_tokens": tokens,
            "block_length": 8,
            "ignore_eos": True,
            **fields,
        }
    )


def is_trial(batch):
    """Whether a pass is the engine's own check of its device."""
    return num_sequences(batch) == 1 and batch.token_ids[0] == batch.attention.positions[0] == 0


def num_sequences(batch):
    return len(batch.attention.key_lengths)


def reference(name):
    return json.loads((FIXTURES / name / "reference.json").read_text())


def is_right(task, text):
    rule = task["rule"]
    if rule is None:
        return text == task["answer"]
    if rule["type"] == "permutation":
        return sorted(text) == sorted(rule["digits"])
    return any(text == digit * rule["count"] for digit in rule["digits"])
