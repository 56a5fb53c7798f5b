"""What a submit does about replicas when `wait_for_replicas` is not given."""

import asyncio
import signal
from contextlib import contextmanager

import pytest

from dfastllm.broker.redis import replication
from dfastllm.broker.redis.discovery import Sentinels
from dfastllm_producer import AsyncClient
from tests.gateway.support import GatewayProcess, line, upload
from tests.support.proxy import Proxy
from tests.support.queues import Queue
from tests.support.scraping import scrape
from tests.support.server import SentinelGroup, Server
from tests.support.waiting import free_port, until

WARNING = "No replica of Redis"


@pytest.fixture
def primary():
    with Server("--save", "", "--repl-diskless-sync-delay", "0") as server:
        yield server


@pytest.fixture
def queue(primary):
    with Queue(primary) as own:
        yield own


@contextmanager
def replica_of(primary, port=None):
    with Server("--save", "", "--replicaof", "127.0.0.1", str(port or primary.port)) as replica:
        until(lambda: replica.redis.info()["master_link_status"] == "up")
        primary.redis.set("probe", 1)
        until(lambda: replica.redis.get("probe"))
        yield replica


def calls(server, command):
    return server.redis.info("commandstats").get(f"cmdstat_{command}", {}).get("calls", 0)


def unreplicated(queue):
    return int(queue.redis.get(f"{queue.prefix}unreplicated") or 0)


@pytest.mark.parametrize("kind", ["request", "job"])
def test_a_submit_outlives_a_crash_of_the_primary(primary, queue, monkeypatch, kind):
    monkeypatch.setattr(replication, "_WAIT_MS", 4000)
    with Proxy(primary.port) as link, replica_of(primary, link.port) as replica:
        link.bytes_per_second = 2000  # so the replica is some tenths of a second behind
        if kind == "job":
            queue.client.submit_job(["a", "b"], job_id="kept")
        else:
            queue.client.submit("a", request_id="kept")
        link.go_silent()
        primary.kill()
        replica.redis.execute_command("REPLICAOF", "NO", "ONE")
        with Queue(replica, name=queue.name) as promoted:
            if kind == "job":
                status = promoted.client.get_job("kept").status()
                assert (status.pending, status.total) == (2, 2)
            else:
                assert promoted.client.get("kept").request_id == "kept"


def test_a_server_with_no_replica_costs_no_wait_until_it_gets_one(primary, queue, caplog):
    for _ in range(20):
        queue.client.submit("a")
    queue.client.submit_job(["a"])
    assert (calls(primary, "wait"), calls(primary, "eval"), unreplicated(queue)) == (0, 0, 0)
    with replica_of(primary):
        until(lambda: queue.client.submit("a") and calls(primary, "wait"))
        queue.new_client(wait_for_replicas=0).submit("a")
        assert calls(primary, "wait") == 1
    assert WARNING not in caplog.text


@pytest.mark.parametrize("fault", [signal.SIGSTOP, signal.SIGKILL])
async def test_with_no_replica_that_answers_work_is_accepted_and_reported(
    primary, queue, caplog, fault
):
    with replica_of(primary) as replica:
        replica.process.send_signal(fault)
        async with AsyncClient(primary.url, queue.name) as client:
            await asyncio.gather(*(client.submit("a") for _ in range(100)))
        assert (unreplicated(queue), caplog.text.count(WARNING)) == (100, 1)
        assert 0 < calls(primary, "wait") < 10  # they do not each wait in turn
        assert queue.redis.ttl(f"{queue.prefix}unreplicated") > 0


def test_the_gateway_waits_too_and_reports_an_outage_until_the_replica_is_back(primary, queue):
    port = free_port()
    with replica_of(primary) as replica, GatewayProcess(*queue.flags) as gateway:
        queue.worker("--metrics-port", port)

        def is_confirmed():
            before = calls(primary, "wait"), unreplicated(queue)
            upload(gateway.client, [line("a")])
            return calls(primary, "wait") > before[0] and unreplicated(queue) == before[1]

        assert is_confirmed()
        replica.process.send_signal(signal.SIGSTOP)
        assert not is_confirmed()
        assert WARNING in gateway.log
        assert scrape(gateway.port)["dfastllm_gateway_unreplicated_submits", queue.name] == 1
        until(lambda: scrape(port)["dfastllm_unreplicated_submits"] == 1)
        replica.process.send_signal(signal.SIGCONT)
        until(is_confirmed)
        assert "confirms new work again" in gateway.log


@pytest.mark.parametrize(("denied", "expected"), [("-info", 0), ("-wait", 2)])
def test_a_server_that_denies_a_command_still_takes_work(primary, queue, denied, expected):
    with replica_of(primary) as replica:
        primary.redis.execute_command("ACL", "SETUSER", "default", denied)
        for _ in range(2):
            queue.client.submit("a")
        primary.redis.execute_command("ACL", "SETUSER", "default", "+@all")
        assert (unreplicated(queue), calls(primary, "wait")) == (expected, 2 - expected)
        until(lambda: replica.redis.xlen(f"{queue.prefix}requests:5") == 2)


def test_a_client_that_misses_a_failover_waits_at_the_new_primary(monkeypatch):
    monkeypatch.setattr(Sentinels, "_watch", lambda *_: asyncio.sleep(999))
    with SentinelGroup("--save", "", replicas=2) as group, Queue(group, group.url) as queue:
        queue.client.submit("a")
        old = group.primary
        group.fail_over()
        [replica] = (each for each in group.servers.values() if each not in (old, group.primary))
        until(lambda: replica.redis.info()["master_port"] == group.primary.port)
        until(lambda: replica.redis.info()["master_link_status"] == "up")
        queue.client.submit("b", request_id="late")
        assert replica.redis.exists(f"{queue.prefix}request:late")
        assert (calls(group.primary, "wait"), unreplicated(queue)) == (1, 0)
