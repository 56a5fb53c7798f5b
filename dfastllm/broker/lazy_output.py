"""A request's result as it came from Redis. Decoded, logprobs take twenty times the room."""

import io
from collections.abc import Iterator
from dataclasses import dataclass

import msgpack

from dfastllm.api.outputs import CompletionOutput, RequestOutput
from dfastllm.broker import wire

_NO_CHOICES = msgpack.packb([])


@dataclass(frozen=True, slots=True)
class LazyOutput:
    """The terminal event of a request that has completed."""

    request_id: str
    event: wire.Event

    @property
    def size(self) -> int:
        """Its bytes."""
        return len(self.event[b"data"])

    def whole(self) -> RequestOutput:
        """Decode all of it."""
        return wire.decode_output(self.event, self.request_id)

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
        output = wire.decode_output({**self.event, b"data": rest}, self.request_id)
        reader = _reader(data, start)
        indexes = range(reader.read_array_header())
        return output, map(wire.decode_choice, indexes, reader)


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
