"""Makes redis-py before 8.2 behave like 8.2. Other packages, such as arq, hold it back."""

import inspect
import ssl
from functools import cache
from typing import Any

import redis
from redis import exceptions
from redis.asyncio import connection

from dfastllm.broker.url import bad_url

_IS_OLD = redis.VERSION < (8, 2)
_POOL_OPTIONS = {"connection_class", "max_connections", "timeout"}


def adapt(options: dict[str, Any]) -> dict[str, Any]:
    """Return a pool's options for the installed redis-py.

    Raises:
        ValidationError: If it lacks one of them.
    """
    if not _IS_OLD:
        return options
    base = options["connection_class"]
    known = {name for each in base.__mro__ for name in inspect.signature(each.__init__).parameters}
    for name in sorted(options.keys() - known - _POOL_OPTIONS):
        raise bad_url(f"its option {name} needs a newer redis-py than {redis.__version__}")
    options = options | {"connection_class": _mended(base)}
    options.pop("retry_on_error", None)  # which it misreads; we do the retrying
    if base is connection.SSLConnection:
        # Version 5 takes the mode only as a word, and accepts any host's certificate by default.
        mode = options.get("ssl_cert_reqs", ssl.CERT_REQUIRED)
        options["ssl_cert_reqs"] = mode.name.removeprefix("CERT_").lower()
        is_wanted = options.get("ssl_check_hostname", True)
        options["ssl_check_hostname"] = is_wanted and mode != ssl.CERT_NONE
        if either := options.get("ssl_certfile") or options.get("ssl_keyfile"):
            # It would pass over one file that holds both.
            options = {"ssl_certfile": either, "ssl_keyfile": either} | options
    return options


@cache
def _mended(base: Any) -> Any:
    parser: Any = connection.DefaultParser

    class Parser(parser):  # type: ignore[misc]
        EXCEPTION_CLASSES = parser.EXCEPTION_CLASSES | {
            "ASK": exceptions.AskError,
            "MOVED": exceptions.MovedError,
            "TRYAGAIN": exceptions.TryAgainError,
            "CLUSTERDOWN": exceptions.ClusterDownError,
        }

    class Connection(base):  # type: ignore[misc]
        def __init__(self, *, driver_info: object = None, **options: Any) -> None:
            super().__init__(**options | {"parser_class": Parser})

        async def send_packed_command(self, *arguments: Any, **options: Any) -> None:
            # From Python 3.12, writing to a socket that was reset raises a TypeError.
            if self._writer and self._writer.is_closing():
                await self.disconnect(nowait=True)
                raise exceptions.ConnectionError("Connection closed by server.")
            await super().send_packed_command(*arguments, **options)

    return Connection
