"""TLS, ACL users, Cluster and unfit servers, on real local servers."""

import re
from contextlib import ExitStack
from multiprocessing import forkserver

import pytest
import redis
import trustme

from dfastllm import BrokerError, ValidationError
from dfastllm.broker.redis import connection, replication
from dfastllm_producer import Client
from tests.support.jobs import copies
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
    monkeypatch.setattr(replication, "_WAIT_MS", 1)
    tool("redis-server")  # the embedded build has no TLS
    authority, port = trustme.CA(), free_port()
    authority.cert_pem.write_to_path(ca := str(tmp_path / "ca.pem"))
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        own := str(tmp_path / "own.pem")
    )
    (tmp_path / "password").write_text("p@ss/word\n")
    manual = (ROOT / "docs/redis.md").read_text()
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
        forkserver.ensure_running()  # or every later worker would inherit the password
        monkeypatch.setenv("DFASTLLM_REDIS_PASSWORD", "p@ss/word")
        with Queue(server, url, redis_ca_file=ca) as queue:
            queue.worker("--redis-ca-file", ca, "--redis-password-file", tmp_path / "password")
            exercise(queue)
            assert queue.command("status", "--redis-ca-file", ca).returncode == 0

        sentinel_port = free_port()
        config = config.replace(str(port), str(sentinel_port), 1).partition("user ")[0]
        config += f"sentinel monitor main 127.0.0.1 {port} 2\n"
        url = f"rediss+sentinel://dfastllm@127.0.0.1:{sentinel_port}/main"
        with (
            Server("--sentinel", config=config),
            Client(url, redis_ca_file=ca, wait_for_replicas=1, reconnect_seconds=0) as client,
            pytest.raises(BrokerError, match="only 0 of 1 replicas"),
        ):
            client.submit("a")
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


def test_a_password_needs_no_escaping_and_a_certificate_check_can_be_waived(tmp_path):
    tool("redis-server")
    port, own, password = free_port(), tmp_path / "own.pem", "/1?a#b@c:d"
    authority = trustme.CA()
    authority.issue_cert("elsewhere").private_key_and_cert_chain_pem.write_to_path(own)
    config = f"tls-port {port}\ntls-cert-file {own}\ntls-key-file {own}\ntls-auth-clients no\n"
    with (
        Server("--requirepass", password, config=config, password=password) as server,
        Queue(server, f"rediss://:{password}@127.0.0.1:{port}/0?ssl_cert_reqs=CERT_NONE") as queue,
    ):
        assert f"request:{queue.client.submit('a').request_id}" in queue.keys()

        authority.cert_pem.write_to_path(trusted := tmp_path / "authority.pem")
        with (
            Client(f"rediss://:{password}@127.0.0.1:{port}", redis_ca_file=str(trusted)) as client,
            pytest.raises(BrokerError, match="mismatch"),  # trusted, but another host's
        ):
            client.submit("a")


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("rename-command XADD ''\nrename-command TIME ''", "it lacks TIME, XADD"),
        ("rename-command EVALSHA ''", "unknown command 'EVALSHA'"),
        ("rename-command WAIT ''", "it lacks WAIT"),
        ("rename-command TIME ''\nuser default on nopass ~* +@all -command -info", "Unknown"),
        ("user default on nopass ~other:* +@all", "permissions"),
    ],
)
def test_a_server_that_lacks_what_the_scripts_need_is_refused_at_the_start(config, cause):
    with Server(config=config) as server, Queue(server, wait_for_replicas=1) as queue:
        with pytest.raises(BrokerError, match=f"cannot run the queue's scripts .*{cause}"):
            queue.client.submit("a")
        assert server.redis.dbsize() == 0


def test_a_worker_refuses_such_a_server_and_a_client_refuses_dragonfly(monkeypatch):
    with Server("--rename-command", "ZRANGE", "") as server, Queue(server) as queue:
        refused = queue.worker(wait=False)
        assert (refused.wait(), "it lacks ZRANGE" in refused.log) == (2, True)

        async def info(_):
            return {"redis_version": "7.4.0", "dragonfly_version": "df-v1.30.0"}

        monkeypatch.setattr(connection, "_info", info)
        with pytest.raises(BrokerError, match="is Dragonfly"):
            queue.client.submit("a")


def test_a_password_that_the_server_quotes_is_not_shown():
    with (
        Server("--rename-command", "AUTH", "") as server,
        Client(server.url.replace("//", "//:secret@")) as client,
        pytest.raises(BrokerError, match="AUTH") as caught,
    ):
        client.submit("a")
    assert "secret" not in caught.value.message


def test_a_cluster_serves_a_queue_from_its_shard_and_follows_a_failover():
    with ExitStack() as stack:
        buses, options = [free_port() for _ in range(3)], ["--cluster-enabled", "yes"]
        options += ["--repl-diskless-sync-delay", "0", "--cluster-port"]
        *nodes, replica = [stack.enter_context(Server(*options, str(bus))) for bus in buses]

        def cluster(node, *command):
            return node.redis.execute_command("CLUSTER", *command)

        for node, slots in zip(nodes, [(0, 8191), (8192, 16383)], strict=True):
            cluster(node, "ADDSLOTSRANGE", *slots)
            cluster(node, "MEET", "127.0.0.1", replica.port, buses[2])
        cluster(nodes[0], "MEET", "127.0.0.1", nodes[1].port, buses[1])
        until(lambda: all(b"state:ok" in cluster(node, "INFO") for node in (*nodes, replica)))

        queue = stack.enter_context(Queue(nodes[0], f"redis+cluster://127.0.0.1:{nodes[0].port}"))
        owner = nodes[cluster(nodes[0], "KEYSLOT", queue.prefix) // 8192]
        other = nodes[owner is nodes[0]]
        cluster(replica, "REPLICATE", cluster(owner, "MYID"))
        queue.worker(url=f"redis+cluster://127.0.0.1:{other.port}")
        exercise(queue)
        assert (owner.redis.dbsize() > 0, other.redis.dbsize()) == (True, 0)
        assert b"messages_publish_received" not in cluster(other, "INFO")  # no wake-up came here
        with (
            Client(other.url, queue.name, reconnect_seconds=0) as client,
            pytest.raises(BrokerError, match=r"redis\+cluster"),
        ):
            client.submit("a")

        handle = queue.new_client(wait_for_replicas=1).submit(chat("copy 123"), slow(8))
        owner.kill()
        cluster(replica, "FAILOVER", "TAKEOVER")
        assert handle.result().outputs[0].text == "123"


@pytest.fixture(scope="module")
def tls_cluster(tmp_path_factory):
    """A seed with no slots, and a node with them all. Both announce the address 127.0.0.1."""
    tool("redis-server")
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    authority.cert_pem.write_to_path(ca := str(folder / "ca.pem"))

    def certificate(name):
        path = folder / f"{name}.pem"
        authority.issue_cert(name).private_key_and_cert_chain_pem.write_to_path(path)
        return path

    def node(port, bus):
        own = certificate("localhost")
        config = f"tls-port {port}\ntls-cert-file {own}\ntls-key-file {own}\ntls-auth-clients no\n"
        config += f"tls-ca-cert-file {ca}\ntls-cluster yes\ncluster-enabled yes\ncluster-port {bus}"
        return Server(config=config)

    ports, buses = ([free_port(), free_port()] for _ in range(2))
    with node(ports[0], buses[0]) as seed, node(ports[1], buses[1]) as owner:
        owner.redis.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
        seed.redis.execute_command("CLUSTER", "MEET", "127.0.0.1", ports[1], buses[1])
        until(lambda: b"state:ok" in owner.redis.execute_command("CLUSTER", "INFO"))

        def client(certified, announced):
            own = certificate(certified)
            owner.redis.config_set("tls-cert-file", str(own), "tls-key-file", str(own))
            owner.redis.config_set("cluster-announce-hostname", announced)
            wanted = [b"hostname", announced.encode()] if announced else []

            def is_known():
                with redis.Redis(port=seed.port, host="127.0.0.1", protocol=2) as plain:
                    slots = plain.execute_command("CLUSTER", "SLOTS")
                return slots and slots[0][2][0] == b"127.0.0.1" and slots[0][2][3] == wanted

            until(is_known)
            url = f"rediss+cluster://localhost:{ports[0]}"
            return Client(url, redis_ca_file=ca, reconnect_seconds=0)

        yield client


@pytest.mark.parametrize(
    ("certified", "announced"), [("localhost", ""), ("127.0.0.1", ""), ("node.test", "node.test")]
)
def test_a_cluster_node_is_verified_by_its_own_name_the_seeds_or_its_address(
    tls_cluster, certified, announced
):
    with tls_cluster(certified, announced) as client:
        client.submit("a").abort()


def test_a_cluster_node_with_another_hosts_certificate_is_refused(tls_cluster):
    with (
        tls_cluster("other.test", "node.test") as client,
        pytest.raises(BrokerError, match="mismatch"),
    ):
        client.submit("a")
