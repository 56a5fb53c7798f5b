"""A completion's body, checked and in our terms."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from dfastllm.broker.wire import pack, params_fields
from dfastllm.errors import ValidationError
from dfastllm.params import SamplingParams
from dfastllm.prompts import CleanPrompt, clean_prompt
from dfastllm.settings import GatewaySettings
from dfastllm_producer.openai.requests import CHAT_URL, parse_body
from dfastllm_producer.openai.schemas import CompletionOptions, checked

_MOST_PROMPTS = 1024


def default_fields(url: str, chat_max_tokens: int) -> dict[str, Any]:
    """Return what a body may leave out. A diffusion model needs a length, and a chat has none."""
    return {"max_tokens": chat_max_tokens} if url == CHAT_URL else {}


@dataclass(frozen=True, slots=True)
class CompletionRequest:
    """What a caller asks for. Each prompt becomes one request on the queue."""

    url: str
    prompts: list[CleanPrompt]
    params: SamplingParams
    options: CompletionOptions

    @classmethod
    def parse(cls, url: str, body: Mapping[str, Any], settings: GatewaySettings) -> Self:
        """Check a body as far as is possible without the model."""
        options = checked(CompletionOptions, body)
        if options.stream_options and not options.stream:
            raise ValidationError("stream_options needs stream to be true", field="stream_options")
        rest = {
            name: value
            for name, value in body.items()
            if name not in CompletionOptions.model_fields
        }
        prompt, fields = parse_body(url, rest)
        params = SamplingParams(**default_fields(url, settings.chat_max_tokens) | fields)

        is_several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        prompts = prompt if is_several else [prompt]
        if len(prompts) > _MOST_PROMPTS:
            message = f"there are {len(prompts)} prompts, and the limit is {_MOST_PROMPTS}"
            raise ValidationError(f"{message}: use a batch", field="prompt")
        if len(prompts) > 1:
            _check_copies(params, len(prompts), settings.max_body_bytes)
        return cls(url, [clean_prompt(each) for each in prompts], params, options)

    @property
    def wants_usage(self) -> bool:
        """Whether its stream ends with the token counts."""
        stream_options = self.options.stream_options
        return bool(stream_options and stream_options.include_usage)

    def content(self) -> bytes:
        """Return what decides the answer, however the body was spelt."""
        options = [self.options.model, self.options.stream, self.options.priority]
        return json.dumps([*options, self.prompts, params_fields(self.params)]).encode()


def _check_copies(params: SamplingParams, count: int, most_bytes: int) -> None:
    """Each prompt's request stores its own copy of a suffix or a schema."""
    if (size := count * len(pack(params_fields(params)))) > most_bytes:
        message = f"the parameters, repeated for each prompt, take {size} bytes"
        limit = f"the limit is {most_bytes}: send fewer prompts at a time"
        raise ValidationError(f"{message}, and {limit}", field="prompt")
