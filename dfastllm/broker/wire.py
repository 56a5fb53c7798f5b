"""The wire format: msgpack maps with a version. Nothing in them is ever unpickled or run."""

import io
import json
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import repeat
from os.path import commonprefix
from typing import Any, NamedTuple

import msgpack

from dfastllm.api.chunks import OPEN_MARK, Delta
from dfastllm.api.defaults import MODEL_FIELDS, STORED_DEFAULTS, OpenLength, with_defaults
from dfastllm.api.outputs import (
    Answer,
    Blank,
    CompletionOutput,
    RequestMetrics,
    RequestOutput,
    TokenLogprob,
    ToolCall,
    optional_fields,
    token_logprob,
)
from dfastllm.api.params import JSON_FIELDS, SamplingParams, stored_params
from dfastllm.api.progress import Commit, StepRecord
from dfastllm.api.prompts import CleanPrompt, clean_prompt
from dfastllm.api.scores import ScoreParams
from dfastllm.api.validation import invalid, unknown_field
from dfastllm.errors import DFastLLMError, ValidationError, describe, error_details, rebuild_error

VERSION = 1
_LONG_LOG_VERSION = 2  # a reader that ignores `unset` has no room for such tokens, and must refuse
_READINGS_LOG_VERSION = 3  # release 0.2 would take a label's log for one of 0.1's
_SHORTEST_KEPT_PREVIEW = 256
MAX_PAYLOAD_BYTES = 16 * 2**20
_REQUEST_FIELDS = ("v", "prompt", "params", "score", "stream")

Event = Mapping[bytes, bytes]

_NO_CHOICES = msgpack.packb([])


def pack(fields: Mapping[str, Any]) -> bytes:
    """Encode a map, with the format's version."""
    # A huge integer, or any object inside an error, goes as its repr.
    data: bytes = msgpack.packb({"v": VERSION, **fields}, default=reprlib.repr)
    return data


def unpack(data: bytes) -> dict[str, Any]:
    """Decode a map, refusing garbage and newer versions."""
    try:
        fields = msgpack.unpackb(data)
    except (ValueError, msgpack.UnpackException) as error:
        raise ValidationError(f"the payload is not msgpack ({describe(error)})") from None
    if not isinstance(fields, dict) or type(fields.get("v")) is not int or fields["v"] < 1:
        raise ValidationError('the payload must be a msgpack map with a format version, "v"')
    if fields["v"] > VERSION:
        raise ValidationError(
            f"the payload has format version {fields['v']}, and this dfastllm reads up to "
            f"{VERSION}: upgrade it",
            field="v",
            value=fields["v"],
        )
    return fields


def check_size(payload: bytes) -> bytes:
    """Return a request's payload, unless it is over the limit."""
    if len(payload) > MAX_PAYLOAD_BYTES:
        raise ValidationError(
            f"the request has {len(payload)} bytes, and the limit is {MAX_PAYLOAD_BYTES}",
            field="prompt",
        )
    return payload


def params_fields(
    params: SamplingParams | ScoreParams, only: set[str] | None = None
) -> dict[str, Any]:
    """Return the fields that differ from the defaults, in a fixed order."""
    # A field with a serializer is not seen as its default, and 0.2 refuses what it does not know.
    fields = params.model_dump(include=only, exclude_defaults=True, exclude_none=True)
    for name in fields.keys() & JSON_FIELDS:  # as text: JSON's integers can outgrow msgpack's
        fields[name] = json.dumps(fields[name], ensure_ascii=False)
    return fields


class Envelope(NamedTuple):
    """What a request or a job leaves to its worker, and the tenant whose prefixes it may reuse.

    It is stored as `unset` beside the payload, which is whole without it. So what was stored with
    none keeps its meaning, and a worker of 0.2 still serves the rest, with its own defaults.
    """

    names: Sequence[str] = ()
    open_length: OpenLength | None = None
    tenant: str = ""

    @classmethod
    def of(cls, params: SamplingParams, open_length: OpenLength | None = None) -> "Envelope":
        """Return what some parameters leave to the model."""
        return cls([n for n in MODEL_FIELDS if n not in params.model_fields_set], open_length)

    def encode(self) -> bytes:
        """Return it as it is stored."""
        length = {"open_length": self.open_length._asdict()} if self.open_length else {}
        tenant = {"tenant": self.tenant} if self.tenant else {}
        return pack({"names": self.names, **length, **tenant}) if any(self) else b""

    @classmethod
    def decode(cls, data: bytes) -> "Envelope":
        """Read it as it is stored."""
        fields = unpack(data) if data else {}
        if (length := fields.get("open_length")) is not None:
            length = OpenLength(*map(length.get, OpenLength._fields))
        return cls(fields.get("names", ()), length, fields.get("tenant", ""))

    def read_params(self, fields: Any) -> SamplingParams:
        """Return stored parameters. Any that are absent count as given, unless they are named."""
        given = {name: value for name, value in STORED_DEFAULTS.items() if name not in self.names}
        return with_defaults(stored_params(fields), given)


@dataclass(frozen=True, slots=True)
class RequestMessage:
    """What a producer asks for. With `open_length`, `max_tokens` is only for older workers."""

    prompt: CleanPrompt
    params: SamplingParams | ScoreParams
    stream: bool = False
    open_length: OpenLength | None = None
    tenant: str = ""

    @property
    def envelope(self) -> Envelope:
        """What its payload cannot say."""
        if isinstance(self.params, ScoreParams):
            return Envelope(tenant=self.tenant)
        return Envelope.of(self.params, self.open_length)._replace(tenant=self.tenant)

    def without_defaults(self) -> "RequestMessage":
        """Return it as releases up to 0.2 stored it, whose digests a retry must match."""
        if isinstance(self.params, ScoreParams):
            return self
        return replace(self, params=with_defaults(self.params, STORED_DEFAULTS))

    def encode(self) -> bytes:
        """Return the payload. Equal requests give equal bytes, which makes submit idempotent."""
        key = "score" if isinstance(self.params, ScoreParams) else "params"
        fields = {"prompt": self.prompt, key: params_fields(self.params), "stream": self.stream}
        return check_size(pack(fields))

    @classmethod
    def decode(cls, payload: bytes, unset: bytes = b"") -> "RequestMessage":
        """Read a payload from any producer.

        Raises:
            ValidationError: For anything that is not a valid request.
        """
        fields = unpack(payload)
        for name in fields.keys() - _REQUEST_FIELDS:
            raise unknown_field(str(name), _REQUEST_FIELDS)
        if not isinstance(stream := fields.get("stream", False), bool):
            raise invalid("stream", stream, "must be true or false")
        prompt, score = clean_prompt(fields.get("prompt")), fields.get("score")
        envelope = Envelope.decode(unset)
        if score is None:
            params = envelope.read_params(fields.get("params"))
            return cls(prompt, params, stream, envelope.open_length, envelope.tenant)
        if not isinstance(score, dict) or fields.get("params"):
            raise invalid("score", score, "must be a map, in a request that has no params")
        asked = ScoreParams(**{str(n): value for n, value in score.items()})
        return cls(prompt, asked, stream, tenant=envelope.tenant)


def encode_delta(delta: Delta, earlier_preview: str = "") -> bytes:
    """Encode a chunk. Its preview's end goes as a count, if it is open or has not changed.

    Otherwise each chunk of a form would repeat all the rest of the form.
    """
    whole, kept = delta.preview, 0
    if len(preview := whole.rstrip(OPEN_MARK)) >= _SHORTEST_KEPT_PREVIEW:
        same = len(commonprefix([whole[::-1], earlier_preview[::-1]]))  # noqa: RUF071
        if len(preview) - (len(whole) - same) >= _SHORTEST_KEPT_PREVIEW:
            preview, kept = whole[:-same], same
    calls = [asdict(call) for call in delta.new_tool_calls]
    return pack(
        {
            "index": delta.index,
            "new_text": delta.new_text,
            "token_ids": delta.token_ids,
            "preview": preview,
            "open_tail": len(whole) - len(preview) - kept,
            **({"kept_tail": kept} if kept else {}),
            "unmasked_count": delta.unmasked_count,
            "total_tokens": delta.total_tokens,
            "finished": delta.finished,
            **({"new_reasoning": delta.new_reasoning} if delta.new_reasoning else {}),
            **({"prompt_tokens": delta.prompt_tokens} if delta.prompt_tokens else {}),
            **({"new_tool_calls": calls} if calls else {}),
        }
    )


def decode_delta(data: bytes) -> Delta:
    """Decode a chunk."""
    fields: dict[str, Any] = {"new_reasoning": "", "kept_tail": 0, "prompt_tokens": 0}
    fields |= unpack(data)
    fields["preview"] += OPEN_MARK * fields["open_tail"]
    fields["new_tool_calls"] = _tool_calls(fields.get("new_tool_calls", ()))
    return Delta(*(fields[name] for name in Delta.__match_args__))


def encode_progress(records: Iterable[StepRecord], *, is_long: bool = False) -> bytes:
    """Encode a piece of a log, which `is_long` past the payload's `max_tokens`.

    Pieces can be concatenated.
    """
    version = _LONG_LOG_VERSION if is_long else VERSION
    return b"".join(
        msgpack.packb((_READINGS_LOG_VERSION, *each) if each.choice < 0 else (version, *each[:4]))
        for each in records
    )


def decode_progress(data: bytes) -> list[StepRecord]:
    """Decode a whole log."""
    unpacker = msgpack.Unpacker(use_list=False, max_buffer_size=len(data) + 1)
    unpacker.feed(data)
    records = []
    for version, *fields in unpacker:
        if version > _READINGS_LOG_VERSION:
            raise ValidationError(f"its saved tokens have format version {version}: upgrade")
        choice, commits, *rest = fields
        records.append(StepRecord(choice, tuple(Commit(*each) for each in commits), *rest))
    return records


@dataclass(slots=True)
class RowOutput:
    """A row's result. Unlike a request's, it does not repeat the prompt."""

    model: str = ""
    prompt_tokens: int = 0
    forward_passes: int = 0
    outputs: list[CompletionOutput] = field(default_factory=list)
    cached_tokens: int = 0
    signature: str = ""


def encode_output(output: RequestOutput) -> bytes:
    """Encode a request's result."""
    return pack(
        {
            "model": output.model,
            "prompt": output.prompt,
            "prompt_token_ids": output.prompt_token_ids,
            "outputs": [_choice_fields(choice) for choice in output.outputs],
            "metrics": asdict(output.metrics),
        }
    )


def encode_row_output(output: RequestOutput, signature: str = "") -> bytes:
    """Encode a row's result."""
    return pack(
        {
            "model": output.model,
            "prompt_tokens": len(output.prompt_token_ids),
            "forward_passes": output.metrics.forward_passes,
            **({"cached_tokens": cached} if (cached := output.metrics.cached_tokens) else {}),
            "signature": signature,
            "outputs": [_choice_fields(choice) for choice in output.outputs],
        }
    )


def encode_error(error: DFastLLMError) -> bytes:
    """Encode an error's attributes. Its class and message are plain fields of the event."""
    details = error_details(error)
    try:
        return pack(details)
    except ValueError:  # a refused value may be nested too deep, or be no valid text
        return pack(details | {"value": reprlib.repr(details.get("value"))})


def decode_error(event: Event, request_id: str | None) -> DFastLLMError:
    """Return the error of a `failed` event."""
    details = unpack(event[b"data"]) if b"data" in event else {}
    return rebuild_error(event[b"error"].decode(), event[b"message"].decode(), request_id, details)


def decode_output(event: Event, request_id: str) -> RequestOutput:
    """Return the result in a request's terminal event, or raise its error."""
    if event[b"type"] == b"failed":
        raise decode_error(event, request_id)
    if b"data" not in event:
        request = RequestMessage.decode(event[b"request"])
        count = 1 if isinstance(request.params, ScoreParams) else request.params.n
        choices = _aborted_choices(event, count)
        metrics = RequestMetrics(attempts=int(event[b"attempts"]))
        return RequestOutput(request_id, "", request.prompt, [], choices, metrics)
    fields = unpack(event[b"data"])
    measured = {"cached_tokens": 0} | fields["metrics"]
    return RequestOutput(
        request_id=request_id,
        model=fields["model"],
        prompt=fields["prompt"],
        prompt_token_ids=fields["prompt_token_ids"],
        outputs=[_decode_choice(i, choice) for i, choice in enumerate(fields["outputs"])],
        metrics=RequestMetrics(*(measured[n] for n in RequestMetrics.__match_args__)),
    )


def decode_row_output(event: Event, job_choices: int = 1) -> RowOutput | DFastLLMError:
    """Return what a row's terminal event holds. `job_choices` is `n` for a row that sets none."""
    if event[b"type"] == b"failed":
        return decode_error(event, None)
    if b"data" not in event:
        own = unpack(event[b"request"]).get("params", {}) if b"request" in event else {}
        return RowOutput(outputs=_aborted_choices(event, own.get("n", job_choices)))
    fields = unpack(event[b"data"])
    outputs = [_decode_choice(i, choice) for i, choice in enumerate(fields["outputs"])]
    counts = fields["prompt_tokens"], fields["forward_passes"]
    added = fields.get("cached_tokens", 0), fields.get("signature", "")
    return RowOutput(fields["model"], *counts, outputs, *added)


def _aborted_choices(event: Event, count: int) -> list[CompletionOutput]:
    """Rebuild, from its log, the partial answer of a request that no worker held."""
    records = decode_progress(event.get(b"progress", b""))
    choices = []
    for index in range(count):
        own = [record for record in records if record.choice == index]
        token_ids = [token for record in own for token in record.token_ids]
        logprobs = {commit.offset: commit.logprob for record in own for commit in record.commits}
        total = sum((logprobs[offset] for offset in range(len(token_ids))), 0.0)
        text = "".join(record.new_text for record in own)
        choices.append(CompletionOutput(index, text, token_ids, total, None, "abort"))
    return choices


def _choice_fields(choice: CompletionOutput) -> dict[str, Any]:
    fields = {
        "text": choice.text,
        "token_ids": choice.token_ids,
        "cumulative_logprob": choice.cumulative_logprob,
        "finish_reason": choice.finish_reason,
        **optional_fields(choice),
    }
    if choice.num_reasoning_tokens is not None:
        fields["num_reasoning_tokens"] = choice.num_reasoning_tokens
    if choice.logprobs is not None:
        fields["logprobs"] = [_logprob_fields(entry) for entry in choice.logprobs]
        # Apart, because older clients unpack each entry by its length.
        fields["steps"] = [entry.step for entry in choice.logprobs]
    return fields


def _logprob_fields(entry: TokenLogprob) -> list[Any]:
    top = [_logprob_fields(each) for each in entry.top]
    return [entry.token_id, bytes(entry.token_bytes), entry.logprob, top]


def _decode_choice(index: int, fields: Mapping[str, Any]) -> CompletionOutput:
    """Return one of a result's `outputs`."""
    logprobs, blanks = fields.get("logprobs"), fields.get("blanks")
    if logprobs is not None:
        logprobs = list(map(_logprob, logprobs, fields.get("steps") or repeat(None)))
    if blanks is not None:
        blanks = {n: Blank(*map(each.get, Blank.__match_args__)) for n, each in blanks.items()}
    if (answers := fields.get("answers")) is not None:
        answers = {n: Answer(*map(each.get, Answer.__match_args__)) for n, each in answers.items()}
    return CompletionOutput(
        index=index,
        text=fields["text"],
        token_ids=fields["token_ids"],
        cumulative_logprob=fields["cumulative_logprob"],
        logprobs=logprobs,
        finish_reason=fields["finish_reason"],
        probabilities=fields.get("probabilities"),
        label_mass=fields.get("label_mass"),
        blanks=blanks,
        reasoning=fields.get("reasoning"),
        tool_calls=_tool_calls(fields.get("tool_calls", ())) or None,
        num_reasoning_tokens=fields.get("num_reasoning_tokens"),
        answers=answers,
    )


def _tool_calls(calls: Iterable[Mapping[str, Any]]) -> list[ToolCall]:
    return [ToolCall(call["id"], call["name"], call["arguments"]) for call in calls]


def _logprob(fields: list[Any], step: int | None) -> TokenLogprob:
    token_id, data, logprob, top = fields
    return token_logprob(token_id, data, logprob, [_logprob(entry, step) for entry in top], step)


@dataclass(frozen=True, slots=True)
class LazyOutput:
    """A completed request's terminal event. Decoded, its logprobs take twenty times the room."""

    request_id: str
    event: Event

    @property
    def size(self) -> int:
        """Its bytes."""
        return len(self.event[b"data"])

    def whole(self) -> RequestOutput:
        """Decode all of it."""
        return decode_output(self.event, self.request_id)

    def count_tokens(self) -> int:
        """Return how many tokens its choices have, without decoding their logprobs."""
        reader, count = _at_choices(self.event[b"data"]), 0
        for _ in range(reader.read_array_header()):
            for _ in range(reader.read_map_header()):
                if reader.unpack() == "token_ids":
                    count += len(reader.unpack())
                else:
                    reader.skip()
        return count

    def split(self) -> tuple[RequestOutput, Iterator[CompletionOutput]]:
        """Return the output without its choices, and those, each decoded only as it is read."""
        data = self.event[b"data"]
        reader = _at_choices(data)
        start = reader.tell()
        reader.skip()
        rest = data[:start] + _NO_CHOICES + data[reader.tell() :]
        output = decode_output({**self.event, b"data": rest}, self.request_id)
        reader = _reader(data, start)
        indexes = range(reader.read_array_header())
        return output, map(_decode_choice, indexes, reader)


def _at_choices(data: bytes) -> msgpack.Unpacker:
    reader = _reader(data, 0)
    reader.read_map_header()
    while reader.unpack() != "outputs":
        reader.skip()
    return reader


def _reader(data: bytes, start: int) -> msgpack.Unpacker:
    stream = io.BytesIO(data)
    stream.seek(start)
    return msgpack.Unpacker(stream, max_buffer_size=len(data))


def as_event(flat: list[bytes]) -> Event:
    """Turn a stream entry's flat list of fields into a mapping."""
    return dict(zip(flat[::2], flat[1::2], strict=True))
