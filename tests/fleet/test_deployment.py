"""What can be checked of the deployment files without a container engine or a cluster."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import quote

import kubernetes_validate
import openai
import pytest
import yaml

from dfastllm.cli.root import cli
from tests.support.queues import COMMAND, Queue
from tests.support.scraping import fetch
from tests.support.server import Server
from tests.support.tiny import LLADA, chat, greedy
from tests.support.tools import ROOT, tool
from tests.support.waiting import free_port, until

DEPLOY = ROOT / "workers/deploy"
MONITORING = DEPLOY / "monitoring"


def check(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def parse_flags(arguments):
    name, *flags = arguments
    return cli.get_command(None, name).make_context(name, flags).params


@pytest.fixture(scope="module")
def services():
    profiles = [part for name in ("gpu", "jobs", "monitoring") for part in ("--profile", name)]
    environment = {**os.environ, "REDIS_PASSWORD": "s3cret", "MODEL": LLADA, "QUEUE": "composed"}
    environment["API_KEY"] = "sk-composed"
    return yaml.safe_load(
        check(tool("docker-compose"), *profiles, "config", cwd=ROOT, env=environment)
    )["services"]


def test_compose_publishes_only_on_loopback_and_names_files_that_exist(services):
    for service in services.values():
        assert all("127.0.0.1" in str(port) for port in service.get("ports", []))
        if "build" in service:
            assert "\nUSER 10001\n" in (ROOT / service["build"]["dockerfile"]).read_text()
            parse_flags(service["command"])
    assert all(
        (ROOT / path).exists()
        for path in re.findall(r"- (\./\S+?):", (ROOT / "docker-compose.yml").read_text())
    )
    assert not re.search(r"worker|\ball\b|torch", (ROOT / "producer/Dockerfile").read_text())


def test_each_service_runs_as_a_plain_process(services):
    port = str(free_port())

    def localised(name, server):
        settings = services[name]["environment"] | {"DFASTLLM_REDIS_URL": server.url}
        return {
            "args": [*COMMAND, *(a.replace("9400", port) for a in services[name]["command"])],
            "env": os.environ | settings,
        }

    with Server(*services["redis"]["command"][1:], password="s3cret") as server:
        assert server.redis.config_get("appendonly") == {"appendonly": "yes"}
        with subprocess.Popen(**localised("worker", server)) as worker:
            try:
                until(lambda: fetch(port, "/readyz")[0] == 200, timeout=120)
                check(
                    sys.executable,
                    *(
                        a.replace("9400", port)
                        for a in services["worker"]["healthcheck"]["test"][2:]
                    ),
                )
                producer = localised("producer", server)
                assert re.search(
                    "Queue composed.*Workers: 1",
                    check(*producer["args"], env=producer["env"]),
                    re.DOTALL,
                )
                check_gateway(services["gateway"], localised("gateway", server))
            finally:
                worker.terminate()
        assert worker.returncode == 0


def check_gateway(service, process):
    port = str(free_port())
    process["args"] = [{"8000": port, "0.0.0.0": "127.0.0.1"}.get(a, a) for a in process["args"]]
    with subprocess.Popen(**process) as gateway:
        try:
            until(lambda: fetch(port, "/readyz")[0] == 200)
            probe = service["healthcheck"]["test"][2:]
            check(sys.executable, *(a.replace("8000", port) for a in probe))
            assert fetch(port, "/v1/models")[0] == 401
            client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="sk-composed")
            answer = client.chat.completions.create(
                model=LLADA, messages=chat("sort 312"), temperature=0, max_tokens=16
            )
            assert answer.choices[0].message.content == "123"
        finally:
            gateway.terminate()
    assert gateway.returncode == 0


def test_a_real_prometheus_has_every_metric_of_the_dashboard_and_the_alerts(queue, tmp_path):
    check(tool("promtool"), "check", "config", MONITORING / "prometheus.yml")
    worker_port, port = free_port(), free_port()
    queue.worker("--metrics-port", worker_port)
    queue.client.generate(chat("copy 123"), greedy())
    check(tool("promtool"), "check", "metrics", input=fetch(worker_port, "/metrics")[1])

    target = {
        "job_name": "w",
        "scrape_interval": "1s",
        "static_configs": [{"targets": [f"127.0.0.1:{worker_port}"]}],
    }
    (tmp_path / "config.yml").write_text(json.dumps({"scrape_configs": [target]}))
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    [group] = yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"]
    expressions = [
        each["expr"] for each in [*group["rules"], *(t for p in panels for t in p["targets"])]
    ]

    def query(expression):
        status, body = fetch(port, f"/api/v1/query?query={quote(expression)}")
        return json.loads(body)["data"]["result"] if status == 200 else None

    flags = [f"--web.listen-address=127.0.0.1:{port}", f"--storage.tsdb.path={tmp_path}/data"]
    with subprocess.Popen(
        [tool("prometheus"), f"--config.file={tmp_path}/config.yml", *flags]
    ) as prometheus:
        try:
            until(lambda: query("dfastllm_backlog_requests"))
            for expression in expressions:
                assert query(expression) is not None, expression
                assert all(query(name) for name in re.findall(r"dfastllm_\w+", expression)), (
                    expression
                )
        finally:
            prometheus.terminate()


def test_the_manifests_fit_kubernetes_and_the_scaler_watches_the_real_streams(server):
    files = sorted((DEPLOY / "kubernetes").iterdir())
    documents = {d["kind"]: d for file in files for d in yaml.safe_load_all(file.read_text())}
    for kind in ("Service", "StatefulSet", "Deployment"):
        kubernetes_validate.validate(documents[kind], "1.33", strict=True)
    [container] = documents["Deployment"]["spec"]["template"]["spec"]["containers"]
    assert parse_flags(container["args"])["metrics_port"] == str(
        container["ports"][0]["containerPort"]
    )

    scaler = documents["ScaledObject"]["spec"]
    assert (scaler["minReplicaCount"], scaler["scaleTargetRef"]["name"]) == (
        0,
        documents["Deployment"]["metadata"]["name"],
    )
    with Queue(server) as queue:
        streams = [
            t["metadata"]["stream"].replace("{default}", f"{{{queue.name}}}")
            for t in scaler["triggers"]
        ]
        handles = [queue.client.submit("a", priority=priority) for priority in range(10)]
        assert [queue.redis.xlen(stream) for stream in streams] == [1] * 10
        queue.worker()
        assert all(handle.result() for handle in handles)
        assert [queue.redis.xlen(stream) for stream in streams] == [0] * 10


def test_the_slurm_script_works_a_job_off_and_exits(queue):
    job = queue.client.submit_job(["a"] * 3)
    settings = {
        "DFASTLLM_MODEL": LLADA,
        "DFASTLLM_REDIS_URL": queue.url,
        "DFASTLLM_QUEUE": queue.name,
    }
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    check(
        "bash",
        DEPLOY / "slurm/workers.sbatch",
        env=os.environ | settings | {"IDLE_SECONDS": "0", "PATH": path},
    )
    assert job.status().completed == 3
