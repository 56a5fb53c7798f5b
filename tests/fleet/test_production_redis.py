"""TLS, ACL users, Sentinel and Cluster, on real local servers."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import trustme

from dfastllm import BrokerError, NotFoundError, ValidationError
from dfastllm_producer import Client
from tests.jobs.test_run import SHORT, copies, count_lines, read_rows, write_rows
from tests.support.queues import Queue
from tests.support.server import Server
from tests.support.tiny import chat, greedy, slow
from tests.support.tools import ROOT, tool
from tests.support.waiting import free_port, until


def exercise(queue):
    handle = queue.client.submit(chat("copy 123"), slow(8))
    assert "".join(chunk.new_text for chunk in handle.stream()) == "123"
    job = queue.client.submit_job(copies([456, 789]), greedy())
    assert [row["text"] for row in job.results()] == ["456", "789"]
    job.delete()
    queue.client.submit("a", slow(400)).abort()


def test_tls_with_a_private_ca_and_the_documented_acl_user(tmp_path, monkeypatch):
    tool("redis-server")  # the embedded build has no TLS
    authority, port = trustme.CA(), free_port()
    authority.cert_pem.write_to_path(ca := str(tmp_path / "ca.pem"))
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        own := str(tmp_path / "own.pem")
    )
    (tmp_path / "password").write_text("p@ss/word\n")
    manual = (ROOT / "docs/operations.md").read_text()
    user = re.search(r"^ACL SETUSER (.*)$", manual, re.MULTILINE)[1].replace(
        "PASSWORD", "p@ss/word"
    )
    config = f"tls-port {port}\ntls-cert-file {own}\ntls-key-file {own}\ntls-auth-clients no\n"
    config += f"user {user}\n"
    url = f"rediss://dfastllm@127.0.0.1:{port}"

    with Server(config=config) as server:
        with (
            Client(url, redis_password="p@ss/word") as client,
            pytest.raises(BrokerError, match="certificate"),
        ):
            client.submit("a")
        with (
            Client(url, redis_ca_file=ca, redis_password="wrong") as client,
            pytest.raises(BrokerError, match="refused the login"),
        ):
            client.submit("a")
        server.redis.acl_log_reset()
        monkeypatch.setenv("DFASTLLM_REDIS_PASSWORD", "p@ss/word")
        with Queue(server, url, redis_ca_file=ca) as queue:
            queue.worker("--redis-ca-file", ca, "--redis-password-file", tmp_path / "password")
            exercise(queue)
            assert queue.command("status", "--redis-ca-file", ca).returncode == 0
        assert server.redis.execute_command("ACL LOG") == []


def test_a_password_in_the_url_or_a_file_wins_over_the_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("DFASTLLM_REDIS_PASSWORD", "another server's")
    (file := tmp_path / "password").write_text("right")
    with (
        Server("--requirepass", "right", password="right") as server,
        Client(server.url.replace("//", "//:right@")) as by_url,
        Client(server.url, redis_password_file=str(file)) as by_file,
    ):
        request_id = by_url.submit("a").request_id
        assert by_file.get(request_id).request_id == request_id


@pytest.mark.parametrize(
    "settings",
    [
        {"redis_url": "redis+sentinel://host:1"},
        {"redis_url": "redis+cluster://host:x"},
        {"redis_url": "redis://host", "redis_ca_file": __file__},
        {"redis_password_file": "/no/such/file"},
    ],
)
def test_settings_that_cannot_work_are_refused(settings):
    with pytest.raises(ValidationError):
        Client(**settings)


def test_a_sentinel_failover_under_load_loses_nothing_silently(tmp_path):
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        primary = stack.enter_context(Server("--repl-diskless-sync-delay", "0"))
        replica = stack.enter_context(Server("--replicaof", "127.0.0.1", str(primary.port)))
        until(lambda: replica.redis.info()["master_link_status"] == "up")
        config = f"sentinel monitor main 127.0.0.1 {primary.port} 1\n"
        config += "sentinel down-after-milliseconds main 1000\nrequirepass s3\n"
        sentinel = stack.enter_context(Server("--sentinel", config=config, password="s3"))
        until(
            lambda: any(
                r.get("master-link-status") == "ok" for r in sentinel.redis.sentinel_slaves("main")
            )
        )
        url = f"redis+sentinel://127.0.0.1:{free_port()},127.0.0.1:{sentinel.port}/main?sentinel_password=s3"
        queue = stack.enter_context(Queue(replica, url))
        queue.worker("--max-batch-size", 4, "--lease-seconds", 2, step_seconds=0.05)

        rows, out = (
            write_rows(tmp_path / "in.jsonl", copies(range(100, 300))),
            tmp_path / "out.jsonl",
        )
        run = pool.submit(queue.command, "run", rows, "-o", out, *SHORT, "--window", 16)
        until(lambda: count_lines(out) > 10)
        handles = queue.client.submit_batch([chat("copy 123")] * 4, slow(24), stream=True)
        next(handles[0].stream())
        primary.kill()

        for handle in handles:
            try:
                assert "".join(chunk.new_text for chunk in handle.stream()) == "123"
            except NotFoundError:  # replication is asynchronous, but a loss is reported
                assert queue.events(handle.request_id) == []
        assert run.result().returncode == 0
        assert [row["text"] for row in read_rows(out)] == [str(n) for n in range(100, 300)]
        exercise(queue)


def test_a_cluster_serves_each_queue_from_the_shard_that_owns_its_slot():
    with ExitStack() as stack:
        buses = [free_port() for _ in range(2)]
        nodes = [
            stack.enter_context(Server("--cluster-enabled", "yes", "--cluster-port", str(bus)))
            for bus in buses
        ]
        for node, slots in zip(nodes, [(0, 8191), (8192, 16383)], strict=True):
            node.redis.execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
        nodes[0].redis.execute_command("CLUSTER", "MEET", "127.0.0.1", nodes[1].port, buses[1])
        until(
            lambda: all(
                b"cluster_state:ok" in node.redis.execute_command("CLUSTER", "INFO")
                for node in nodes
            )
        )

        queue = stack.enter_context(Queue(nodes[0], f"redis+cluster://127.0.0.1:{nodes[0].port}"))
        owner = nodes[nodes[0].redis.execute_command("CLUSTER", "KEYSLOT", queue.prefix) // 8192]
        other = nodes[owner is nodes[0]]
        queue.worker(url=f"redis+cluster://127.0.0.1:{other.port}")
        exercise(queue)
        assert (owner.redis.dbsize() > 0, other.redis.dbsize()) == (True, 0)
        with (
            Client(other.url, queue.name, reconnect_seconds=0) as client,
            pytest.raises(BrokerError, match=r"redis\+cluster"),
        ):
            client.submit("a")
