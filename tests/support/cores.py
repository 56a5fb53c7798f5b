"""An engine core that a test steps by hand."""

from dfastllm import DFastLLMConfig
from dfastllm.engine.core import EngineCore


def core_on(model, **settings):
    return EngineCore(model, DFastLLMConfig(model=model.name, **settings))


def add(core, prompt, params, **options):
    request = core.input_processor.prepare("test", prompt, params, **options)
    core.scheduler.add(request)
    return request


def run(core, prompts, params):
    """Answer the prompts in one batch, with one set of parameters or one each."""
    each = params if isinstance(params, list) else [params] * len(prompts)
    outcomes = dict.fromkeys(add(core, *pair) for pair in zip(prompts, each, strict=True))
    while core.has_work:
        outcomes |= {update.request: update.outcome for update in core.step()}
    return list(outcomes.values())


def tokens_of(outputs):
    return [choice.token_ids for output in outputs for choice in output.outputs]
