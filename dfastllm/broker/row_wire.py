"""The wire format of a job: what its rows share, stored once, and what each adds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dfastllm.broker import wire
from dfastllm.errors import ValidationError
from dfastllm.params import SamplingParams, clean_params
from dfastllm.prompts import CleanPrompt, clean_prompt


@dataclass(frozen=True, slots=True)
class SharedMessage:
    """What all the rows of a job have in common.

    Attributes:
        params: The defaults, which a row may override.
        template: Fixed text, with a row's values to go between the pieces.
        system: A system message for every row that has none.
    """

    params: SamplingParams
    template: Sequence[str] | None = None
    system: str | None = None

    def encode(self) -> bytes:
        """Return it as it is stored."""
        params = wire.params_fields(self.params)
        fields = {"params": params, "template": self.template, "system": self.system}
        return wire.check_size(wire.pack(fields))

    @classmethod
    def decode(cls, data: bytes) -> "SharedMessage":
        """Read it as it is stored."""
        fields = wire.unpack(data)
        return cls(clean_params(fields["params"]), fields["template"], fields["system"])

    def encode_row(self, prompt: CleanPrompt, overrides: Mapping[str, Any]) -> bytes:
        """Return the payload of a row that is a request."""
        fields: dict[str, Any] = {"prompt": prompt}
        if overrides:
            checked = self.params.replace(**overrides)
            changed = wire.params_fields(checked)
            fields["params"] = {n: changed.get(n, getattr(checked, n)) for n in sorted(overrides)}
        return wire.check_size(wire.pack(fields))

    def encode_values(self, values: Sequence[str]) -> bytes:
        """Return the payload of a row that fills the template."""
        return wire.check_size(wire.pack({"values": values}))

    def decode_row(self, payload: bytes, *, can_chat: bool) -> wire.RequestMessage:
        """Return a row as a whole request. Only the worker knows if its model can chat."""
        fields = wire.unpack(payload)
        params = self.params.replace(**fields["params"]) if "params" in fields else self.params
        if self.template is None:
            prompt = clean_prompt(fields.get("prompt"))
            if self.system is None:
                return wire.RequestMessage(prompt, params)
        else:
            pairs = zip(self.template, [*fields["values"], ""], strict=True)
            prompt = "".join(piece + value for piece, value in pairs)
        return wire.RequestMessage(frame_prompt(prompt, self.system, can_chat=can_chat), params)


def frame_prompt(prompt: CleanPrompt, system: str | None, *, can_chat: bool) -> CleanPrompt:
    """Make text a user message where the model can chat, and put the system message first."""
    if isinstance(prompt, str):
        if not can_chat:
            return prompt if system is None else f"{system}\n\n{prompt}"
        prompt = [{"role": "user", "content": prompt}]
    messages = [message for message in prompt if isinstance(message, dict)]
    if not messages:
        raise ValidationError("a system message cannot be added to token ids", field="system")
    if system is None or messages[0]["role"] == "system":
        return messages
    return [{"role": "system", "content": system}, *messages]
