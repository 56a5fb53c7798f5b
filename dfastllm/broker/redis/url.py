"""Reading a Redis URL.

A standard parser ends the login at its first `/`, `?` or `#`, and takes the rest of the password
for a host or a path. Here the login ends at the last `@`, and everything after it must make sense.
No error quotes the URL: in one that cannot be read, any part may be the password.
"""

import codecs
import difflib
import math
import re
import ssl
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import unquote, unquote_plus

from redis.asyncio.connection import (
    URL_QUERY_ARGUMENT_PARSERS,
    Connection,
    SSLConnection,
    UnixDomainSocketConnection,
)

from dfastllm.errors import ValidationError
from dfastllm.extras import require_unix

Address: TypeAlias = tuple[str, int]

_SCHEME = re.compile(r"(rediss?)(?:\+(sentinel|cluster))?://|unix://", re.IGNORECASE)
_HOST = re.compile(r"(?:\[([0-9a-fA-F:.]+(?:%[\w%.-]+)?)\]|([\w.-]*))(?::([0-9]{0,5}))?")
_SOCKET = re.compile(r"(?:((?!/).*)@)?(?:localhost)?(/[^?]*|)(?:\?(.*))?", re.DOTALL)
_ENCODE = "in a password, write @ as %40, ? as %3F, & as %26 and % as %25"


class RedisUrl(NamedTuple):
    """A URL's meaning.

    Attributes:
        kind: "sentinel" or "cluster", or "" for one server.
        seeds: The sentinels, or nodes of the Cluster.
        service: The name by which the sentinels know the primary.
        sentinel_password: Their own password.
        options: For redis-py's connection pool.
    """

    kind: str
    seeds: list[Address]
    service: str
    sentinel_password: str | None
    options: dict[str, Any]


class _Parts(NamedTuple):
    scheme: str
    login: str
    place: str
    query: str


def read_url(url: str) -> RedisUrl:
    """Read a URL.

    Raises:
        ValidationError: If any part of it is wrong or ambiguous.
    """
    if not (scheme := _SCHEME.match(url := url.strip())):
        raise bad_url("its scheme must be redis, rediss, unix, redis+sentinel or redis+cluster")
    parts, base, kind = _split(url), (scheme[1] or "unix").lower(), (scheme[2] or "").lower()
    options = _read_query(parts.query, base, kind)
    username, _, password = map(unquote, parts.login.partition(":"))
    options |= {"username": username} if username else {}
    options |= {"password": password} if password else {}
    if base == "unix":
        require_unix("a unix:// URL", "use redis://")
        options |= {"path": unquote(parts.place)} if parts.place else {}
        if "path" not in options:
            raise bad_url("it needs the socket's path, as in unix:///run/redis.sock")
        return RedisUrl(
            "", [], "", None, options | {"connection_class": UnixDomainSocketConnection}
        )

    options["connection_class"] = SSLConnection if base == "rediss" else Connection
    hosts, *path = parts.place.split("/")
    path, service = [unquote(step) for step in path if step], ""
    if kind == "sentinel":
        if not path:
            raise bad_url("it needs the service's name, as in redis+sentinel://host:26379/NAME")
        service = path.pop(0)
    if path:
        if kind == "cluster" or not re.fullmatch(r"[0-9]{1,9}", "/".join(path)):
            raise bad_url("its path can only be a database's number, and a Cluster has none")
        options.setdefault("db", int(path[0]))
    if not kind:
        options |= _read_host(hosts)
        return RedisUrl("", [], "", None, options)
    seeds, default_port = [], 26379 if kind == "sentinel" else 6379
    for seed in map(_read_host, hosts.split(",")):
        if "host" not in seed:
            raise bad_url("one of its hosts is empty")
        seeds.append((seed["host"], seed.get("port", default_port)))
    return RedisUrl(kind, seeds, service, options.pop("sentinel_password", None), options)


def redact(url: str) -> str:
    """Return a URL that `read_url` accepts without its login and options."""
    parts = _split(url.strip())
    return parts.scheme + parts.place


def without_passwords(url: str) -> str:
    """Return a URL with all but its passwords."""
    scheme, login, place, query = _split(url.strip())
    user, pairs = login.partition(":")[0], query.split("&")
    query = "&".join(p for p in pairs if not unquote_plus(p.partition("=")[0]).endswith("password"))
    return scheme + f"{user}@" * bool(user) + place + f"?{query}" * bool(query)


def bad_url(cause: str) -> ValidationError:
    """Return the error for a URL that cannot be used."""
    message = f"redis_url is not a URL like redis://user:password@host:6379: {cause}"
    return ValidationError(message, field="redis_url")


def _split(url: str) -> _Parts:
    scheme = found[0] if (found := _SCHEME.match(url)) else ""
    rest = url.removeprefix(scheme)
    if scheme.lower() == "unix://":  # whose path may hold an @
        if not (match := _SOCKET.fullmatch(rest)):
            raise bad_url("a socket's path starts with a third slash, as in unix:///run/redis.sock")
        parts = _Parts(scheme, *match.groups(default=""))
    else:
        login, _, tail = rest.rpartition("@")
        place, _, query = tail.partition("?")
        parts = _Parts(scheme, login, place, query)
    if not re.search(r"\?.*=", parts.login, re.DOTALL):
        return parts
    # The @ may as well be in an option's value. That is the standard reading, so it comes first.
    head, _, query = rest.partition("?")
    parts = _split(scheme + head)._replace(query=query)
    holders = {pair.partition("=")[0] for pair in query.split("&") if "@" in pair}
    hosts = parts.place.partition("/")[0].split(",")
    has_place = scheme.lower() == "unix://" or all(
        _HOST.fullmatch(host) and not host.startswith(":") for host in hosts
    )
    if not (parts.place and has_place and holders <= _OPTIONS.keys()):
        raise bad_url(f"it is unclear where its password ends; {_ENCODE}")
    return parts


def _read_host(text: str) -> dict[str, Any]:
    match = _HOST.fullmatch(text)
    if not match or (match[3] and not 0 < int(match[3]) < 2**16):
        raise bad_url("its host or port is wrong, or no @ follows its password")
    host = unquote(match[1] or match[2]).lower()
    try:
        host.encode("idna")  # as the resolver will
    except UnicodeError:
        raise bad_url("its host is not a valid name") from None
    return ({"host": host} if host else {}) | ({"port": int(match[3])} if match[3] else {})


def _read_query(query: str, scheme: str, kind: str) -> dict[str, Any]:
    options: dict[str, Any] = {}
    may_be_secret = False
    for pair in filter(None, query.split("&")):
        name, equals, value = map(unquote_plus, pair.partition("="))
        if not equals or name not in _OPTIONS:
            nearest = difflib.get_close_matches(name, _OPTIONS, n=1)
            if may_be_secret or not equals or not re.fullmatch(r"[a-z]+(_[a-z]+)+", name):
                cause = "one of its options is unknown or has no value"
            else:
                cause = f"its option {name} is unknown"
            raise bad_url(f"{cause}; " + (f"did you mean {nearest[0]}?" if nearest else _ENCODE))
        may_be_secret |= name.endswith("password")
        if needed := _scheme_needed(name, scheme, kind):
            raise bad_url(f"its option {name} is only for {needed}")
        if value and name not in options:
            convert, expected = _OPTIONS[name]
            with suppress(ValueError, LookupError, TypeError):
                options[name] = convert(value)
            if name not in options:
                raise bad_url(f"its option {name} must be {expected}")
    return options


def _scheme_needed(option: str, scheme: str, kind: str) -> str | None:
    if option.startswith("ssl_") and scheme != "rediss":
        return "rediss://"
    if option == "sentinel_password" and kind != "sentinel":
        return "redis+sentinel://"
    if option == "path" and scheme != "unix":
        return "unix://"
    if option in ("host", "port", "socket_keepalive") and scheme == "unix":
        return "redis:// and rediss://"
    return None


def _number(kind: type, least: float, most: float = 2**31) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        if not least <= (number := kind(text)) <= most:
            raise ValueError
        return number

    return convert


def _boolean(text: str) -> bool:
    words = {"1": True, "true": True, "yes": True, "y": True, "t": True, "on": True}
    words |= {"0": False, "false": False, "no": False, "n": False, "f": False, "off": False}
    return words[text.lower()]


def _verify_mode(text: str) -> ssl.VerifyMode:
    """Celery's spelling, CERT_NONE, is as common as redis-py's."""
    return ssl.VerifyMode["CERT_" + text.upper().removeprefix("SSL.").removeprefix("CERT_")]


_TEXT = str, "text"
_BOOLEAN = _boolean, "true or false"
_COUNT = _number(int, 0), "a whole number"
_SECONDS = _number(float, 0, math.inf), "a number of seconds"
_OPTIONS: dict[str, tuple[Callable[[str], Any], str]] = {
    **dict.fromkeys(("username", "password", "sentinel_password", "host", "path"), _TEXT),
    **dict.fromkeys(("client_name", "lib_name", "lib_version", "encoding_errors"), _TEXT),
    **dict.fromkeys(("ssl_keyfile", "ssl_certfile", "ssl_password", "ssl_ciphers"), _TEXT),
    **dict.fromkeys(("ssl_ca_certs", "ssl_ca_data", "ssl_ca_path"), _TEXT),
    **dict.fromkeys(("socket_keepalive", "ssl_check_hostname", "retry_on_timeout"), _BOOLEAN),
    **dict.fromkeys(("decode_responses", "legacy_responses"), _BOOLEAN),
    **dict.fromkeys(("db", "health_check_interval", "max_connections", "protocol"), _COUNT),
    **dict.fromkeys(("socket_timeout", "timeout"), _SECONDS),
    "socket_connect_timeout": (_number(float, 1e-3), "a positive number of seconds"),
    "socket_read_size": (_number(int, 1), "a positive whole number"),
    "port": (_number(int, 1, 2**16 - 1), "a port"),
    "encoding": (lambda text: codecs.lookup(text).name, "an encoding"),
    "ssl_cert_reqs": (_verify_mode, "none, optional or required"),
    "ssl_min_version": (lambda text: ssl.TLSVersion(int(text)), "771 (TLS 1.2) or 772 (TLS 1.3)"),
    **{
        name: (URL_QUERY_ARGUMENT_PARSERS[name], "a list of names that redis-py knows")
        for name in ("ssl_include_verify_flags", "ssl_exclude_verify_flags", "retry_on_error")
    },
}
