"""A Redis URL is read as it was meant or refused, and its password is never shown."""

import ssl
import traceback
from urllib.parse import quote, unquote

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from redis.asyncio.connection import Connection, parse_url

from dfastllm import ValidationError
from dfastllm.broker.redis.url import read_url, redact
from dfastllm_producer import Client

PIECES = [*"/?#@:&=[], +", "Zq", "Zq", "77", "%41", "db", "://", "password="]
PLACES = {
    "redis://{}@host:1/2": "redis://host:1/2",
    "rediss://{}@[::1]?socket_timeout=3": "rediss://[::1]",
    "redis+sentinel://{}@a:1,b/main?sentinel_password=s": "redis+sentinel://a:1,b/main",
    "redis+cluster://{}@a:1,b": "redis+cluster://a:1,b",
    "unix://{}@/run/redis@1/socket?db=2": "unix:///run/redis@1/socket",
}


@pytest.mark.parametrize("form", PLACES)
@given(st.sampled_from(["", "user"]), st.lists(st.sampled_from(PIECES), min_size=1).map("".join))
@example("", "/Zq")
@example("", "77#Zq")
@example("user", "77?Zq")
@example("user", "77?Zq=Zq")
@example("", "77?password=Zq")
def test_a_password_is_read_whole_or_refused_and_never_shown(form, user, password):
    escaped = read_url(form.format(f"{user}:{quote(unquote(password), safe='')}"))
    assert escaped.options["password"] == unquote(password)
    url = form.format(f"{user}:{password}")
    try:
        assert (read_url(url), redact(url)) == (escaped, PLACES[form])
    except ValidationError as error:
        assert "=" in password.partition("?")[2]  # which looks like an option
        assert "Zq" not in error.message
        assert "77" not in error.message


@pytest.mark.parametrize(
    "url",
    [
        "redis://",
        "redis://:6380",
        "REDIS://Host/",
        "redis://user@host/3",
        "redis://:p%40ss@my_host.svc:1/3?db=4&client_name=a+b&socket_keepalive=true&db=5&password=",
        "redis://host:1/0?password=a@b/c&username=me",
        "redis://me:a@b@[fe80::1]:2?health_check_interval=5&retry_on_timeout=no",
        "rediss://host?ssl_check_hostname=false&ssl_ca_certs=/a@b/ca.pem",
        "unix:///run/redis@1/socket?db=1&password=a@b",
        "unix://me:secret@/run/socket",
    ],
)
def test_a_standard_url_means_what_it_means_to_redis_py(url):
    assert read_url(url).options == {"connection_class": Connection} | dict(parse_url(url))


def test_options_are_read_as_they_were_meant():
    options = read_url("rediss://host?ssl_cert_reqs=CERT_NONE&password=a#b?c").options
    assert (options["ssl_cert_reqs"], options["password"]) == (ssl.CERT_NONE, "a#b?c")
    options = read_url("rediss://host?ssl_min_version=771").options
    assert options["ssl_min_version"] is ssl.TLSVersion.TLSv1_2


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("redis://user:secret", "no @ follows"),
        ("redis://:1/secret", "database's number"),
        ("redis://:1#secret", "no @ follows"),
        ("redis://:1?secret", "unknown or has no value"),
        ("user:secret@host", "scheme"),
        ("redis://host:1?pasword=a@secret", "unclear"),
        ("redis://host?password=a&secret_b=c", "%26"),
        ("redis://host:70000", "port"),
        ("redis://a..b", "not a valid name"),
        ("redis+cluster://a,", "empty"),
        ("unix://", "socket's path"),
        ("unix://run/socket", "third slash"),
        ("redis://host?socket_timeot=1", "did you mean socket_timeout"),
        ("redis://host?parser_class=a", "parser_class is unknown"),
        ("redis://host?db=secret", "db must be a whole number"),
        ("redis://host?socket_connect_timeout=nan", "positive number"),
        ("redis://host?encoding=secret", "an encoding"),
        ("redis://host?ssl_cert_reqs=none", "only for rediss://"),
        ("redis://host?sentinel_password=secret", r"only for redis\+sentinel://"),
        ("rediss://host?ssl_cert_reqs=secret", "none, optional or required"),
        ("rediss://host?ssl_check_hostname=secret", "true or false"),
        ("rediss://host?ssl_min_version=1", "TLS 1.2"),
        ("rediss://host?ssl_include_verify_flags=a", "verify_flags must be a list"),
        ("rediss://host?ssl_ciphers=a", "cannot set up TLS with ssl_ciphers"),
        ("rediss://host?ssl_certfile=/no/such/file", "No such file"),
        ("rediss://host?ssl_keyfile=/no/such/file", "cannot set up TLS"),
    ],
)
def test_a_url_that_cannot_work_is_refused_with_its_cause(url, cause):
    with pytest.raises(ValidationError, match=cause) as caught:
        Client(url)
    assert "secret" not in "".join(traceback.format_exception(caught.value, limit=0))
