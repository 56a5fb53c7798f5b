"""Inputs that are URLs, through fsspec."""

import glob
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from dfastllm.errors import DFastLLMError, describe
from dfastllm.extras import require_extra
from dfastllm_producer.inputs.records import unreadable

_URL = re.compile(r"[a-z][a-z0-9+]+://", re.IGNORECASE)
_LOGIN = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"(https?://[^\s?]*)\?[^\s'\"]*", re.IGNORECASE)
_QUOTED = re.compile(r"(?:[!-$&-~]|%[0-9A-Fa-f]{2})*")
_BLOCK_BYTES = 8 * 2**20
_SILENCE_SECONDS = 120


def is_url(name: str) -> bool:
    """Return whether a name starts as `s3://` does."""
    return bool(_URL.match(name))


def shown_url(text: str) -> str:
    """Return some text without the passwords and signatures of its URLs."""
    return _QUERY.sub(r"\1", _LOGIN.sub("", text))


class RemoteStore:
    """The file system that a URL names. Its credentials are found as its own library finds them.

    Attributes:
        path: The URL's, within it.
    """

    def __init__(self, url: str) -> None:
        require_extra("remote")
        import fsspec

        self._url = url
        # A web server has no folders, and the ? of its URLs is no wildcard.
        self._is_web = url.lower().startswith(("http://", "https://"))
        with self._naming(url):
            self._files, path = fsspec.core.url_to_fs(
                url, **_web_options(url) if self._is_web else {}
            )
        self.path: str = path

    def name_of(self, path: str) -> str:
        """Return what messages call a file."""
        return shown_url(self._url if path == self.path else self._files.unstrip_protocol(path))

    def is_folder(self, path: str) -> bool:
        """Return whether a path has files below it."""
        with self._naming(self._url):
            return not self._is_web and self._files.info(path)["type"] == "directory"

    def files_below(self, path: str) -> list[str]:
        """Return every file below a folder, relative to it."""
        with self._naming(self._url):
            found = self._files.find(path)
        return [name.removeprefix(path).lstrip("/") for name in found if not name.endswith("/")]

    def matches(self, path: str) -> dict[str, bool] | None:
        """Return whether each match of a glob is a folder, or None if it is no glob."""
        if self._is_web or not glob.has_magic(path):
            return None
        with self._naming(self._url):
            found = self._files.glob(path, detail=True)
        return {name: facts["type"] == "directory" for name, facts in found.items()}

    def has_match(self, folder: str, pattern: str) -> bool:
        """Return whether a folder is seen to hold a name. Those above the input may be closed."""
        with suppress(Exception):
            return not self._is_web and bool(self._files.glob(f"{folder}/{pattern}"))
        return False

    def read(self, path: str) -> bytes:
        """Return a small file."""
        with self._naming(self.name_of(path)):
            return bytes(self._files.cat_file(path))

    def download(self, path: str, copy: IO[bytes]) -> None:
        """Write a whole file to a stream."""
        name, size = self.name_of(path), 0
        with self._naming(name):
            # Without a block size, a web server is asked once, and need not serve ranges.
            file = self._files.open(path, block_size=0 if self._is_web else _BLOCK_BYTES)
        with file:
            while True:
                with self._naming(name):
                    block = file.read(_BLOCK_BYTES)
                if not block:
                    break
                size += copy.write(block)
            if not self._is_web and size != file.size:
                raise unreadable(f"{name} changed, or was cut short, while it was being read")

    @contextmanager
    def _naming(self, name: str) -> Iterator[None]:
        try:
            yield
        except DFastLLMError:
            raise
        except Exception as error:  # each store's library has errors of its own
            is_missing = isinstance(error, FileNotFoundError) and not error.__cause__
            cause = "there is no such file" if is_missing else describe(error.__cause__ or error)
            raise unreadable(shown_url(f"cannot read {name} ({cause})")) from None


def _web_options(url: str) -> dict[str, Any]:
    """By default, aiohttp gives a download five minutes in all, and ignores proxy variables.

    It also quotes URLs anew, which breaks a signature that covers `%2F`.
    """
    from aiohttp import ClientTimeout

    timeout = ClientTimeout(sock_connect=_SILENCE_SECONDS, sock_read=_SILENCE_SECONDS)
    client = {"timeout": timeout, "trust_env": True, "requote_redirect_url": False}
    return {"client_kwargs": client, "encoded": bool(_QUOTED.fullmatch(url))}
