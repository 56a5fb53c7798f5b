"""The wire format of a job: what its rows share, what each adds, and the signature on a result."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Literal, NamedTuple, TypeAlias

from dfastllm.api.defaults import OpenLength
from dfastllm.api.params import SamplingParams, given_fields, stored_params
from dfastllm.api.prompts import CleanPrompt, Span, clean_prompt, is_chat
from dfastllm.api.questions import Question, read_questions
from dfastllm.api.validation import unknown_field
from dfastllm.broker import wire
from dfastllm.errors import ValidationError

# Where a row's random draws come from. With "none", they are fixed by the request, if it has any.
Draws: TypeAlias = Literal["none", "job seed", "no seed"]

# A release raises it when it corrects results. Earlier answers are then never reused.
ANSWERS_REVISION = 1


class RowMessage(NamedTuple):
    """A row as a whole request.

    Attributes:
        prompt: With the job's template and system message.
        params: The job's, with the row's own.
        has_job_seed: It samples under the seed of the whole job, so its draws need its number too.
        cells: The parts of a plain prompt that are data, where no special token is read.
        open_length: Set if it is a chat with no limit.
        slots: Where the row's own text is, in a plain prompt or a chat's last message, if it is
            not the whole of that. Spans come only from there.
    """

    prompt: CleanPrompt
    params: SamplingParams
    has_job_seed: bool
    cells: Sequence[Span] = ()
    open_length: OpenLength | None = None
    slots: Sequence[Span] | None = None


@dataclass(frozen=True, slots=True)
class SharedMessage:
    """What all the rows of a job have in common.

    Attributes:
        params: The defaults, which a row may override.
        template: Fixed text, with a row's values to go between the pieces.
        system: A system message for every row that has none.
        open_length: For the chats that set no `max_tokens`. It is stored apart, in `wire.Envelope`.
        taught: Questions that no row is asked unless it names them.
    """

    params: SamplingParams
    template: Sequence[str] | None = None
    system: str | None = None
    open_length: OpenLength | None = None
    taught: Mapping[str, Question] | None = None

    @property
    def heads(self) -> dict[str, Question]:
        """The taught questions that it holds. A row that asks one carries only its name."""
        held = self.taught or self.params.questions or {}
        return {name: question for name, question in held.items() if question.head}

    def encode(self) -> bytes:
        """Return it as it is stored."""
        params = wire.params_fields(self.params)
        fields = {"params": params, "template": self.template, "system": self.system}
        taught = {"taught": encode_questions(self.taught)} if self.taught else {}
        return wire.check_size(wire.pack(fields | taught))

    @classmethod
    def decode(cls, data: bytes, unset: bytes = b"") -> "SharedMessage":
        """Read it as it is stored."""
        fields = _unpack(data, ("params", "template", "system", "taught"))
        envelope = wire.Envelope.decode(unset)
        params = envelope.read_params(fields["params"])
        taught = read_questions(fields["taught"]) if "taught" in fields else None
        return cls(params, fields["template"], fields["system"], envelope.open_length, taught)

    def encode_row(self, prompt: CleanPrompt, overrides: Mapping[str, Any]) -> bytes:
        """Return the payload of a row that is a request."""
        return self._encode({"prompt": prompt}, overrides)

    def encode_values(self, values: Sequence[str], overrides: Mapping[str, Any]) -> bytes:
        """Return the payload of a row that fills the template."""
        return self._encode({"values": values}, overrides)

    def _encode(self, fields: dict[str, Any], overrides: Mapping[str, Any]) -> bytes:
        if own := {name: value for name, value in overrides.items() if name != "system"}:
            checked = self.params.replace(**own)
            if checked.temperature != self.params.temperature:  # as it does with labels
                own["temperature"] = checked.temperature
            changed = wire.params_fields(checked, only=own.keys() - {"questions"})
            if "questions" in own and checked.questions:
                changed["questions"] = encode_questions(checked.questions, self.heads)
            fields["params"] = {n: changed.get(n, getattr(checked, n)) for n in sorted(own)}
        if "system" in overrides:  # among the parameters, where an older worker cannot ignore it
            fields.setdefault("params", {})["system"] = overrides["system"]
        return wire.check_size(wire.pack(fields))

    def draws(self, payload: bytes) -> Draws:
        """Return what a row's answer depends on, besides its request."""
        return self._draws(wire.unpack(payload).get("params", {}) if b"params" in payload else {})

    def _draws(self, own: Mapping[str, Any]) -> Draws:
        params = self.params
        is_random = own.get("remasking", params.remasking) in ("random", "origin")
        if not (own.get("temperature", params.temperature) or is_random):
            return "none"
        if own.get("seed", params.seed) is None:
            return "no seed"
        return "none" if "seed" in own else "job seed"

    def decode_row(self, payload: bytes, *, can_chat: bool) -> RowMessage:
        """Return a row as a whole request. Only the worker knows if its model can chat."""
        fields = _unpack(payload, ("prompt", "values", "params"))
        own = dict(fields.get("params", {}))
        system = own.pop("system", self.system)
        if isinstance(own.get("questions"), str) and (heads := self.heads):
            asked = json.loads(own["questions"]).items()
            own["questions"] = {name: each or heads.get(name) for name, each in asked}
        params = stored_params(given_fields(self.params) | own) if own else self.params
        has_job_seed = self._draws(own) == "job seed"
        cells: list[Span] = []
        length = None
        if self.template is None or "prompt" in fields:
            prompt = clean_prompt(fields.get("prompt"))
            length = self.open_length if is_chat(prompt) and "max_tokens" not in own else None
            if system is None:
                return RowMessage(prompt, params, has_job_seed, open_length=length)
        else:
            pairs = zip(self.template, [*fields["values"], ""], strict=True)
            parts = [part for pair in pairs for part in pair]
            prompt, ends = "".join(parts), list(accumulate(map(len, parts)))
            cells = list(zip(ends[:-2:2], ends[1:-1:2], strict=True))
        framed = frame_prompt(prompt, system, can_chat=can_chat)
        if not isinstance(framed, str):
            return RowMessage(framed, params, has_job_seed, (), length, cells or None)
        shift = len(framed) - len(prompt)  # the system message, which is text as well
        cells = [(0, shift), *((start + shift, end + shift) for start, end in cells)]
        slots = cells[1:] or [(shift, len(framed))]
        return RowMessage(framed, params, has_job_seed, cells, slots=slots)


def encode_questions(
    questions: Mapping[str, Question], held: Mapping[str, Question] | None = None
) -> str:
    """Return questions as JSON, with null for each that the reader holds already."""
    pairs = questions.items()
    fields = {n: None if held and each is held.get(n) else each.to_dict() for n, each in pairs}
    return json.dumps(fields, ensure_ascii=False)


def _unpack(data: bytes, known: Sequence[str]) -> dict[str, Any]:
    """A later release's row is refused, and so left for its own workers."""
    fields = wire.unpack(data)
    for name in fields.keys() - {"v", *known}:
        raise unknown_field(str(name), known)
    return fields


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


class Signature(NamedTuple):
    """All that an answer depends on, besides its request. Unsigned answers have the defaults.

    Attributes:
        revision: The worker's `ANSWERS_REVISION`.
        chat_template: A digest of its chat template.
        model: A digest of its model's fingerprint, precision and configuration.
    """

    revision: int = 0
    chat_template: str = ""
    model: str = ""

    def encode(self) -> str:
        """Return it as it is stored."""
        return f"{self.revision}:{self.chat_template}:{self.model}"

    @classmethod
    def decode(cls, text: str) -> "Signature":
        """Read it as it is stored."""
        if not text:
            return cls()
        revision, chat_template, model, *_ = text.split(":")
        return cls(int(revision), chat_template, model)


def short_digest(*parts: object) -> str:
    """Return a part of a signature."""
    return hashlib.blake2b(ascii(parts).encode(), digest_size=5).hexdigest()
