"""A multipart form with one file, read as it arrives."""

from typing import Any

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from dfastllm.errors import ValidationError

# For all of a form that is not its file.
MAX_OVERHEAD_BYTES = 2**16


class MultipartForm:
    """Splits a body into its small fields, which it keeps, and its file, which it hands on.

    Attributes:
        filename: None until the part named `file` has begun.
    """

    def __init__(self, content_type: str | None) -> None:
        media_type, options = parse_options_header(content_type)
        if media_type != b"multipart/form-data" or not options.get(b"boundary"):
            raise ValidationError("the body must be multipart/form-data, with a file and a purpose")
        self.filename: str | None = None
        self._values: dict[str, bytearray] = {}
        self._file_data = bytearray()
        self._target = self._file_data
        self._header = bytearray()
        self._disposition = b""
        self._overhead = 0
        self._has_ended = False
        try:
            self._parser = MultipartParser(
                options[b"boundary"],
                {
                    "on_header_field": self._on_header_name,
                    "on_header_value": self._on_header_value,
                    "on_header_end": self._header.clear,
                    "on_headers_finished": self._begin_part,
                    "on_part_data": lambda data, start, end: self._target.extend(data[start:end]),
                    "on_end": self._on_end,
                },
            )
        except FormParserError:
            raise _malformed() from None

    def feed(self, piece: bytes) -> bytes:
        """Take the next piece of the body, and return what it holds of the file."""
        try:
            self._parser.write(piece)
        except FormParserError:
            raise _malformed() from None
        data = bytes(self._file_data)
        self._file_data.clear()
        self._overhead += len(piece) - len(data)
        if self._overhead > MAX_OVERHEAD_BYTES:
            raise ValidationError("the form is too large: send the file as the part named file")
        return data

    def fields(self) -> dict[str, Any]:
        """Return the other fields of a whole form, with `a[b]` nested under `a`."""
        if not self._has_ended:
            raise _malformed()
        fields: dict[str, Any] = {}
        for name, value in self._values.items():
            outer, _, inner = name.removesuffix("]").partition("[")
            text = value.decode(errors="replace")
            if inner and isinstance(fields.setdefault(outer, {}), dict):
                fields[outer][inner] = text
            else:
                fields[name] = text
        return fields

    def _on_header_name(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]

    def _on_header_value(self, data: bytes, start: int, end: int) -> None:
        if self._header.lower() == b"content-disposition":
            self._disposition += data[start:end]

    def _begin_part(self) -> None:
        _, options = parse_options_header(self._disposition)
        self._disposition = b""
        name = options.get(b"name", b"").decode(errors="replace")
        if name != "file":
            self._target = self._values[name] = bytearray()
        elif self.filename is None:
            self.filename = options.get(b"filename", b"").decode(errors="replace")[:255] or "upload"
            self._target = self._file_data
        else:
            raise ValidationError("the form has two files: upload one at a time", field="file")

    def _on_end(self) -> None:
        self._has_ended = True


def _malformed() -> ValidationError:
    return ValidationError("the multipart body is malformed or cut short")
