"""The work that forms, forced text and lookahead save: `python -m benchmarks.less_work`."""

import tempfile
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pydantic

from benchmarks.checkpoints import SMOLLM2, as_llada
from benchmarks.support import (
    TINY_LLADA,
    Rows,
    greedy,
    paired,
    print_machine,
    print_table,
    random_ids,
    tiny_tasks,
)
from dfastllm import DFastLLMConfig, DFastLLMEngine, SamplingParams
from dfastllm.engine.core import EngineCore
from dfastllm.engine.decoding.text.grammar import Matcher

_TICKET = (
    "I ordered a blue kettle three weeks ago and paid for express delivery. It arrived yesterday "
    "with a cracked lid, and the box had clearly been opened before. I called your hotline twice, "
    "waited for forty minutes each time, and was cut off. My card was also charged twice for the "
    "same order. I have been a customer for nine years, and this has never happened before. Please "
    "send a new kettle or give me my money back by Friday, or I will close my account.\n"
)
_TRAITS = "Angry Urgent Refund Billing Delivery Damage Phone Loyal Polite Spam".split()  # noqa: SIM905


class _Person(pydantic.BaseModel):
    first_name: str = pydantic.Field(max_length=12)
    age_in_years: int = pydantic.Field(ge=0, le=120)
    city_of_residence: str = pydantic.Field(max_length=12)
    is_a_student: bool


def _engine(model: str) -> DFastLLMEngine:
    return DFastLLMEngine(DFastLLMConfig(model=model, dtype="float32", threads=1, device="cpu"))


def questions() -> Rows:
    """16 tickets on ModernBERT, with one question and with ten."""
    prompts = [f"Ticket {number}: {_TICKET}" for number in range(16)]
    lines = [f"{trait}: [[{trait}: Yes|No]]." for trait in _TRAITS]
    one, ten = (SamplingParams(form=" ".join(each), temperature=0) for each in (lines[:1], lines))
    with _engine("answerdotai/ModernBERT-base") as engine:
        single, together = paired(
            3, *(partial(engine.generate_batch, prompts, p) for p in (one, ten))
        )
        passes = engine.generate(prompts[0], ten).metrics.forward_passes
    details = f"{single:.2f} s, {together:.2f} s; {passes} pass"
    yield "Ten questions in a form: the time of one", f"{together / single:.2f}x", details


def forced_text() -> Rows:
    """A schema of four properties on SmolLM2, and the tiny LLaDA's JSON tasks."""
    texts = ["Maria, 34, teaches in Lisbon.", "Tom is 19 and studies in Leeds.", "Ana, 61, Quito."]
    people = [[{"role": "user", "content": f"Describe this person in JSON: {t}"}] for t in texts]
    tasks = [task["messages"] for task in tiny_tasks() if task["task"] == "json"]
    tiny = pydantic.create_model("Tiny", name=str, age=int)
    for model, prompts, schema in ((SMOLLM2, people, _Person), (TINY_LLADA, tasks, tiny)):
        params = SamplingParams(json_schema=schema, temperature=0, max_tokens=64)
        with _engine(model) as engine:
            now = _passes(engine, prompts, params)
            with patch.object(Matcher, "forced", lambda _: []):
                before = _passes(engine, prompts, params)
        name = f"Passes that forced text saves on {model.rpartition('/')[2]}"
        yield name, f"{1 - now / before:.0%}", f"{before}, {now}"


def _passes(
    engine: DFastLLMEngine, prompts: list[list[dict[str, str]]], params: SamplingParams
) -> int:
    return sum(output.metrics.forward_passes for output in engine.generate_batch(prompts, params))


def lookahead() -> Rows:
    """A prompt of 128 tokens in `fast` mode, at two tokens a pass. Only the counts matter."""
    with tempfile.TemporaryDirectory() as folder:
        model = as_llada(Path(folder) / "llada", layers=1, vocabulary=3072)
        core = EngineCore.load(DFastLLMConfig(model=model, device="cpu"))
    for length, kept in ((256, 64), (256, 256), (1024, 64), (1024, 1024)):
        params = greedy(max_tokens=length, steps=length // 2, block_length=32)
        whole, short = (count_fed(core, p, kept) for p in (params, params.replace(lookahead=96)))
        name = f"Tokens fed for each of {kept} kept, at max_tokens {length}"
        yield name, f"{whole / short:.2f}x fewer", f"{whole:.1f}, {short:.1f}"


def count_fed(core: EngineCore, params: SamplingParams, kept: int, prompt: int = 128) -> float:
    """Return the tokens that a request is fed for each of its first `kept`."""
    before, request = core.stats(), core.input_processor.prepare("a", random_ids(prompt), params)
    core.add(request)
    while core.stats().tokens_generated - before.tokens_generated < kept:
        core.step()
    core.abort([request])
    return (core.stats().tokens_fed - before.tokens_fed) / kept


if __name__ == "__main__":
    print_machine()
    rows = (row for case in (questions, forced_text, lookahead) for row in case())
    print_table(["Work", "Result", "Without, with"], rows)
