"""The model `dfastllm` for EleutherAI's lm-evaluation-harness.

Importing this module registers it, and `python -m dfastllm_producer.lm_eval` is the harness's own
command with that done.
"""

import asyncio
import json
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from random import Random
from typing import Any, Self, TypeVar

from dfastllm.api.params import SamplingParams
from dfastllm.api.prompts import Message, clean_prompt
from dfastllm.api.scores import DEFAULT_SAMPLES, Score, ScoreParams, read_score
from dfastllm.api.validation import invalid, is_too_long, unknown_field
from dfastllm.broker.wire import RequestMessage
from dfastllm.errors import GenerationError, ValidationError
from dfastllm.extras import require_extra
from dfastllm.settings import DFastLLMConfig, QueueSettings
from dfastllm_producer.client.async_client import InternalClient
from dfastllm_producer.commands.deployment import Deployment
from dfastllm_producer.jobs.rows import JOB_PRIORITY
from dfastllm_producer.progress import progress_bar

require_extra("lm-eval")

from lm_eval.__main__ import cli_evaluate  # noqa: E402
from lm_eval.api.model import LM  # noqa: E402
from lm_eval.api.registry import register_model  # noqa: E402
from lm_eval.models.utils import normalize_gen_kwargs  # noqa: E402
from lm_eval.utils import simple_parse_args_string  # noqa: E402

T = TypeVar("T")

_IN_FLIGHT = 1024
_DEFAULT_MAX_TOKENS = 256  # the harness's own
_DEFAULT_DEVICE = "cuda:0"  # which the harness gives even where there is none
# The harness wants a prompt as text, but only the worker has the model's template.
_CHAT_MARK, _OPEN_CHAT_MARK = "\x00dfastllm chat\x00", "\x00dfastllm open chat\x00"
_DEPLOYMENT_FIELDS = {
    "config",
    "devices",
    *DFastLLMConfig.model_fields,
    *QueueSettings.model_fields,
}


class DFastLLM(LM):  # type: ignore[misc]
    """Runs the harness's requests on a queue's workers, or on a worker of its own.

    Args:
        samples: For scores on a masked model.
        **settings: `model` or `redis_url`, as for the commands, with any other of their settings;
            and sampling parameters, over which a task's own win.
    """

    def __init__(self, samples: int = DEFAULT_SAMPLES, **settings: Any) -> None:
        super().__init__()
        known = {*_DEPLOYMENT_FIELDS, *SamplingParams.model_fields, "samples"}
        for name in settings.keys() - known:
            raise unknown_field(name, known)
        self._deployment = Deployment.choose(dict.fromkeys(_DEPLOYMENT_FIELDS) | settings)
        own = {name: value for name, value in settings.items() if name not in _DEPLOYMENT_FIELDS}
        self._params = SamplingParams(**{"temperature": 0, "max_tokens": _DEFAULT_MAX_TOKENS} | own)
        self._has_temperature = "temperature" in own
        self._samples = samples

    @classmethod
    def create_from_arg_obj(
        cls, arg_dict: dict[str, Any], additional_config: dict[str, Any] | None = None
    ) -> Self:
        """Build from `--model_args`. The harness's batch size has no use: workers form batches."""
        device = (additional_config or {}).get("device")
        is_wanted = "model" in arg_dict and device not in (None, _DEFAULT_DEVICE)
        settings: dict[str, Any] = {"device": device} if is_wanted else {}
        return cls(**settings | arg_dict)

    @classmethod
    def create_from_arg_string(
        cls, arg_string: str, additional_config: dict[str, Any] | None = None
    ) -> Self:
        """See `create_from_arg_obj`."""
        return cls.create_from_arg_obj(simple_parse_args_string(arg_string), additional_config)

    @property
    def tokenizer_name(self) -> str:
        """Names the harness's cache of prompts, which are the same here for every model."""
        return "dfastllm"

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """Return messages in a form that the other methods read back."""
        return (_CHAT_MARK if add_generation_prompt else _OPEN_CHAT_MARK) + json.dumps(chat_history)

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        """Score each continuation."""

        async def answer(client: InternalClient, context: str, text: str) -> tuple[float, bool]:
            prompt, is_open = _prompt(context)
            # Space at the end goes to the continuation, as the harness's own models split a pair.
            if isinstance(prompt, str):
                prompt, text = _space_moved(prompt, text)
            elif is_open:
                prompt[-1]["content"], text = _space_moved(prompt[-1]["content"], text)
            score = await self._score(client, prompt, text, continue_final_message=is_open)
            return score.logprob, score.is_greedy

        return self._run("loglikelihood", requests, answer)

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        """Score each text. One that is longer than the context is scored in windows."""

        async def answer(client: InternalClient, text: str) -> float:
            try:
                return (await self._score(client, "", text)).logprob
            except ValidationError as error:
                if not is_too_long(error):
                    raise
            total, window = 0.0, 0
            while True:  # only a worker can count the windows
                try:
                    total += (await self._score(client, "", text, window=window)).logprob
                except ValidationError as error:
                    if error.field == "window" and error.value == window > 0:
                        return total
                    raise
                window += 1

        return self._run("loglikelihood_rolling", requests, answer)

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        """Answer each prompt. One that repeats gets another draw each time, even under a seed."""
        times_asked: Counter[str] = Counter()

        async def answer(client: InternalClient, context: str, options: dict[str, Any]) -> str:
            own = dict(normalize_gen_kwargs(options, self._params.max_tokens))
            if own.pop("do_sample") and not self._has_temperature:
                own.setdefault("temperature", 1.0)
            if (beams := own.pop("num_beams", 1)) not in (1, None):
                raise invalid("num_beams", beams, "must be 1, since there is no beam search")
            prompt, is_open = _prompt(context)
            own |= {"continue_final_message": True} if is_open else {}
            stop = [*self._params.stop, *filter(None, own.pop("until"))]
            params = self._params.replace(max_tokens=own.pop("max_gen_toks"), stop=stop, **own)
            if params.seed is not None and params.temperature:
                if repeat := times_asked[context]:
                    params = params.replace(seed=Random(f"{params.seed} {repeat}").getrandbits(63))
                times_asked[context] += 1
            output = await client.generate(prompt, params, priority=JOB_PRIORITY, timeout=None)
            if output.aborted:
                raise GenerationError("a request was aborted", request_id=output.request_id)
            return output.outputs[0].text

        return self._run("generate_until", requests, answer)

    async def _score(self, client: InternalClient, prompt: Any, text: str, **options: Any) -> Score:
        params = ScoreParams(
            continuation=text,
            samples=self._samples,
            seed=self._params.seed or 0,
            block_length=self._params.block_length,
            **options,
        )
        message, request_id = RequestMessage(clean_prompt(prompt), params), uuid.uuid4().hex
        try:
            handle = await client.submit_message(message, request_id, JOB_PRIORITY, None)
            return read_score(await handle.result(timeout=None))
        except asyncio.CancelledError:
            await client.session.abandon([request_id])
            raise

    def _run(
        self, kind: str, requests: Sequence[Any], answer: Callable[..., Awaitable[T]]
    ) -> list[T]:
        results: dict[int, T] = {}
        waiting = enumerate(requests)

        async def answer_all(client: InternalClient) -> None:
            async def take_turns() -> None:
                for number, request in waiting:
                    results[number] = await answer(client, *request.args)
                    self.cache_hook.add_partial(kind, request.args, results[number])
                    advance(1, 0)

            try:
                async with asyncio.TaskGroup() as group:  # one failure aborts the rest
                    for _ in range(min(_IN_FLIGHT, len(requests))):
                        group.create_task(take_turns())
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None

        with progress_bar(len(requests), 0) as advance:
            self._deployment.run(answer_all)
        return [results[number] for number in range(len(requests))]


def _prompt(context: str) -> tuple[str | list[Message], bool]:
    """Return a prompt, and whether it is a chat whose last message is to be continued."""
    for mark in (_CHAT_MARK, _OPEN_CHAT_MARK):
        if context.startswith(mark):
            return json.loads(context.removeprefix(mark)), mark == _OPEN_CHAT_MARK
    return context, False


def _space_moved(prompt: str, text: str) -> tuple[str, str]:
    kept = prompt.rstrip()
    return kept, prompt[len(kept) :] + text


register_model("dfastllm")(DFastLLM)

if __name__ == "__main__":
    cli_evaluate()
