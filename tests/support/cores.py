"""An engine core that a test steps by hand."""

import random

from dfastllm import DFastLLMConfig
from dfastllm.api.chunks import ChunkAssembler
from dfastllm.broker import wire
from dfastllm.engine.core import EngineCore
from tests.support.tiny import greedy

PREAMBLE = random.Random(0).choices(range(90), k=96)
PLAIN = {"prefix_reuse": False, "max_tokens_per_pass": 10**6}


def params_for(name, **fields):
    blocks = {} if name == "causal" else {"block_length": 8}
    return greedy(**{"ignore_eos": True} | blocks | fields)


def core_on(model, **settings):
    return EngineCore(model, DFastLLMConfig(model=model.name, **settings))


def add(core, prompt, params, **options):
    request = core.input_processor.prepare("test", prompt, params, **options)
    core.add(request)
    return request


def run(core, prompts, params):
    """Answer the prompts in one batch, with one set of parameters or one each."""
    each = params if isinstance(params, list) else [params] * len(prompts)
    outcomes = dict.fromkeys(add(core, *pair) for pair in zip(prompts, each, strict=True))
    outcomes |= {update.request: update.outcome for update in finish(core)}
    return list(outcomes.values())


def finish(core):
    """Step until there is no work, and return all the updates."""
    updates = []
    while core.has_work:
        updates += step(core)
    return updates


def streamed(core):
    """Finish, and also return the chunks as a client would get them."""
    updates, assembler = finish(core), ChunkAssembler()
    deltas = (wire.decode_delta(wire.encode_delta(d)) for update in updates for d in update.deltas)
    return updates, [assembler.add("0", delta) for delta in deltas]


def step(core):
    """Step, and put back in line what was evicted, as `DFastLLMEngine` does."""
    updates = core.step()
    for update in updates:
        if update.evicted:
            core.add(update.request)
    return updates


def step_twice_on_the_recorded_canvas(core, entry):
    """Feed DiffusionGemma the noise of a reference entry, in place of its own."""
    executor, launch = core._runner.executor, core._runner.executor.launch

    def on_the_recorded_canvas(batch):
        batch.token_ids[-16:] = entry["canvas_ids"]
        return launch(batch)

    executor.launch = on_the_recorded_canvas
    add(core, entry["prompt_ids"], greedy(mode="standard"))
    core.step(), core.step()


def check_nothing_is_held(core):
    cache, table = core._cache, core._runner.table
    assert (cache.tokens_promised, cache.allocator.num_in_use, table.choices) == (0, 0, {})
    cache._prefixes.make_free(cache.allocator.capacity)
    assert sorted(cache.allocator.allocate(cache.allocator.capacity)) == list(
        range(cache.allocator.capacity)
    )


def tokens_of(outputs):
    return [choice.token_ids for output in outputs for choice in output.outputs]
