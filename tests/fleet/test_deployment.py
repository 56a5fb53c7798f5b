"""What can be checked of the deployment files without a container engine or a cluster."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tomllib
from pathlib import Path
from urllib.parse import quote

import kubernetes_validate
import openai
import pytest
import yaml

from dfastllm.cli.root import cli
from dfastllm.settings import GatewaySettings, QueueSettings
from tests.gateway.support import CHAT, GatewayProcess
from tests.support.commands import RunningCommand
from tests.support.jobs import start
from tests.support.queues import COMMAND, Queue, dfastllm
from tests.support.scraping import fetch, scrape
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


@pytest.mark.parametrize("secret", ["REDIS_PASSWORD", "API_KEY"])
def test_compose_does_not_start_without_a_secret(secret):
    environment = os.environ | {"REDIS_PASSWORD": "a", "API_KEY": "b", "MODEL": "c", secret: ""}
    command = [tool("docker-compose"), "config"]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, check=False)
    assert done.returncode and secret.encode() in done.stderr


def test_no_deployment_file_has_a_known_password_or_an_open_port(services):
    grafana = services["grafana"]["environment"]
    assert grafana["GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION"] == "true"
    assert grafana["GF_AUTH_ANONYMOUS_ORG_ROLE"] == "Viewer"
    assert not parse_flags(services["gateway"]["command"])["allow_anonymous"]
    for name, kind in (("redis", "StatefulSet"), ("gateway", "Deployment")):
        documents = manifest(name)
        assert documents["Service"]["spec"].get("type", "ClusterIP") == "ClusterIP"
        [container] = documents[kind]["spec"]["template"]["spec"]["containers"]
        assert ({"--requirepass", "always"} <= {*container["args"]}) == (name == "redis")
        assert "--allow-anonymous" not in container["args"]


def test_no_documented_command_for_a_gpu_or_for_monitoring_starts_the_cpu_worker(services):
    pages = ("docker-compose.yml", "docs/operations.md")
    text = "".join((ROOT / page).read_text() for page in pages)
    commands = re.findall(r"docker compose --profile \w+ up -d(.*)", text)
    assert len(commands) >= 4
    for command in commands:
        named = shlex.split(command, comments=True)
        needed = [other for name in named for other in services[name].get("depends_on", ())]
        assert named and "worker" not in named + needed, command


def test_prometheus_scrapes_the_ports_of_the_workers_and_the_gateway(services):
    jobs = yaml.safe_load((MONITORING / "prometheus.yml").read_text())["scrape_configs"]
    found = [each for job in jobs for each in job["dns_sd_configs"]]
    ports = {name: str(each["port"]) for each in found for name in each["names"]}
    assert ports.keys() == {"worker", "worker-gpu", "gateway"}
    for name, port in ports.items():
        flags = parse_flags(services[name]["command"])
        assert port == flags["gateway_port" if name == "gateway" else "metrics_port"]


@pytest.mark.usefixtures("unmeasured")
@pytest.mark.parametrize("is_forked", [True, pytest.param(False, marks=pytest.mark.long)])
def test_each_service_runs_as_a_plain_process(services, is_forked):
    port = str(free_port())

    def start_worker(args, env):
        if is_forked:
            return RunningCommand(args[len(COMMAND) :], env)
        return subprocess.Popen(args, env=env)

    def localised(name, server):
        settings = services[name]["environment"] | {"DFASTLLM_REDIS_URL": server.url}
        return {
            "args": [*COMMAND, *(a.replace("9400", port) for a in services[name]["command"])],
            "env": os.environ | settings,
        }

    with Server(*services["redis"]["command"][1:], password="s3cret") as server:
        assert server.redis.config_get("appendonly") == {"appendonly": "yes"}
        assert server.redis.config_get("appendfsync") == {"appendfsync": "always"}
        with start_worker(**localised("worker", server)) as worker:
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


def steady(*pages):
    """Return the series of metrics pages that stay the same."""
    samples = [line.rpartition(" ") for page in pages for line in page.splitlines()]
    return {name: (float(value), 0) for name, _, value in samples if name.startswith("dfastllm_")}


def firing(tmp_path, series):
    """Return the alerts that fire after 15 minutes. A series is (start, rise each minute)."""
    inputs = [
        {"series": name, "values": f"{start:f}+{rise:f}x15"}
        for name, (start, rise) in series.items()
    ]
    none_fires = {"expr": 'ALERTS{alertstate="firing"}', "eval_time": "15m", "exp_samples": []}
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": [none_fires]}
    path = tmp_path / "rules.yml"
    path.write_text(json.dumps({"rule_files": [str(MONITORING / "alerts.yml")], "tests": [test]}))
    done = subprocess.run(
        [tool("promtool"), "test", "rules", path], capture_output=True, text=True, check=False
    )
    names = set(re.findall(r'alertname="Dfastllm(\w+)"', done.stdout + done.stderr))
    assert bool(names) == bool(done.returncode), done.stdout + done.stderr
    return names


def alert_rules():
    [group] = yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"]
    return group["rules"]


def calls(route, status):
    return f'dfastllm_gateway_requests_total{{route="{route}",status="{status}"}}'


# A busy fleet, just within every threshold. The next test checks these names on real processes.
HEALTHY = {
    "dfastllm_token_budget_used_ratio": (0.5, 0),
    "dfastllm_worker_ready": (1, 0),
    'dfastllm_backlog_requests{priority="7"}': (100, 0),
    "dfastllm_step_duration_seconds_count": (0, 600),
    "dfastllm_held_jobs": (0, 0),
    "dfastllm_unreplicated_submits": (0, 0),
    "dfastllm_dead_letters": (0, 0),
    'dfastllm_oldest_wait_seconds{priority="5"}': (30, 0),
    'dfastllm_oldest_wait_seconds{priority="6"}': (3600, 0),
    'dfastllm_requests_total{outcome="completed"}': (0, 96),
    'dfastllm_requests_total{outcome="failed"}': (0, 4),
    calls(f"POST {CHAT}", 200): (0, 46),
    calls(f"POST {CHAT}", 400): (0, 50),
    calls(f"POST {CHAT}", 504): (0, 4),
    calls("GET /readyz", 503): (0, 1000),
}
TROUBLES = {
    "NoWorkers": {"dfastllm_token_budget_used_ratio": None},
    "NoWorkerReady": {"dfastllm_worker_ready": (0, 0)},
    "Stalled": {"dfastllm_step_duration_seconds_count": (600, 0)},
    "JobsHeld": {"dfastllm_held_jobs": (1, 0)},
    "UnreplicatedSubmits": {"dfastllm_unreplicated_submits": (1, 0)},
    "LiveTrafficWaits": {'dfastllm_oldest_wait_seconds{priority="5"}': (31, 0)},
    "Failures": {'dfastllm_requests_total{outcome="failed"}': (0, 6)},
    "GatewayErrors": {calls(f"POST {CHAT}", 504): (0, 6)},
    "DeadLetters": {"dfastllm_dead_letters": (1, 0)},
}


def test_each_alert_fires_for_its_own_trouble_and_none_for_a_healthy_fleet(tmp_path):
    assert {rule["alert"] for rule in alert_rules()} == {f"Dfastllm{name}" for name in TROUBLES}
    assert not firing(tmp_path, HEALTHY)
    for name, changes in TROUBLES.items():
        series = {each: values for each, values in (HEALTHY | changes).items() if values}
        assert firing(tmp_path, series) == {name}


@pytest.fixture
def gateway(queue):
    with GatewayProcess(
        *queue.flags, constants={"gateway.accounting._BACKLOG_FRESH_SECONDS": 0}
    ) as process:
        yield process


def test_the_alerts_and_the_dashboard_work_on_real_metrics(queue, gateway, tmp_path):
    check(tool("promtool"), "check", "config", MONITORING / "prometheus.yml")
    worker_port, port = free_port(), free_port()

    def alerts():
        return firing(tmp_path, steady(fetch(gateway.port, "/metrics")[1]))

    assert (firing(tmp_path, {}), alerts()) == ({"NoWorkers"}, set())
    handle = queue.client.submit(chat("copy 123"), greedy())
    assert alerts() == {"NoWorkerReady"}
    queue.worker("--metrics-port", worker_port, "--priorities", "0-5")
    assert (handle.result().outputs[0].text, alerts()) == ("123", set())
    queue.client.submit(chat("copy 123"), greedy(), priority=6)
    assert alerts() == {"NoWorkerReady"}
    until(lambda: scrape(worker_port).get(("dfastllm_backlog_requests", "6")))
    page = fetch(worker_port, "/metrics")[1]
    assert "NoWorkerReady" not in firing(tmp_path, steady(page))
    assert gateway.fetch("POST", CHAT)[0] == 400
    real = steady(page, fetch(gateway.port, "/metrics")[1]).keys()
    assert {name for name in HEALTHY if "gateway" not in name} | {
        calls(f"POST {CHAT}", 400)
    } <= real
    for each in (worker_port, gateway.port):
        check(tool("promtool"), "check", "metrics", input=fetch(each, "/metrics")[1])

    target = {
        "job_name": "w",
        "scrape_interval": "1s",
        "static_configs": [{"targets": [f"127.0.0.1:{worker_port}", f"127.0.0.1:{gateway.port}"]}],
    }
    (tmp_path / "config.yml").write_text(json.dumps({"scrape_configs": [target]}))
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    expressions = [
        each["expr"] for each in [*alert_rules(), *(t for p in panels for t in p["targets"])]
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
            until(lambda: query("dfastllm_gateway_backlog_requests"))
            for expression in expressions:
                assert query(expression) is not None, expression
                assert all(query(name) for name in re.findall(r"dfastllm_\w+", expression)), (
                    expression
                )
        finally:
            prometheus.terminate()


def manifest(name):
    """Return a file's documents by kind. Kubernetes has no schemas for KEDA's."""
    documents = [*yaml.safe_load_all((DEPLOY / "kubernetes" / f"{name}.yaml").read_text())]
    for document in documents:
        if "keda" not in document["apiVersion"]:
            kubernetes_validate.validate(document, "1.33", strict=True)
    return {document["kind"]: document for document in documents}


def test_the_deployment_files_name_this_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    paths = [ROOT / "docker-compose.yml", *ROOT.glob("*/Dockerfile"), *DEPLOY.rglob("*.*")]
    text = "".join(path.read_text() for path in paths)
    assert set(re.findall(r"dfastllm[\w-]*(?::|==)(\d[\d.]*)", text)) == {version}


def test_a_workers_pod_finds_the_driver_on_gke_and_never_falls_back_to_the_cpu():
    [container] = manifest("worker")["Deployment"]["spec"]["template"]["spec"]["containers"]
    assert {"name": "DFASTLLM_DEVICE", "value": "cuda"} in container["env"]
    assert "LD_LIBRARY_PATH=/usr/local/nvidia/lib64" in (ROOT / "workers/Dockerfile").read_text()


def test_the_gateways_manifest_leads_from_its_service_to_its_port():
    documents = manifest("gateway")
    service, pod = documents["Service"]["spec"], documents["Deployment"]["spec"]["template"]
    [container] = pod["spec"]["containers"]
    [port] = container["ports"]
    assert service["selector"] == pod["metadata"]["labels"]
    assert service["ports"][0]["targetPort"] == port["name"]
    flags = parse_flags(container["args"])
    scraped = pod["metadata"]["annotations"]["prometheus.io/port"]
    assert flags["gateway_port"] == scraped == str(port["containerPort"])
    names = {each["name"].removeprefix("DFASTLLM_").lower() for each in container["env"]}
    assert (
        {"api_key", "max_storage_bytes"}
        < names
        <= {*GatewaySettings.model_fields, *QueueSettings.model_fields}
    )


def test_the_manifests_fit_kubernetes_and_the_scaler_watches_the_real_streams(server):
    documents = manifest("redis") | manifest("worker") | manifest("autoscaler")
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
            if t["type"] == "redis-streams"
        ]
        handles = [queue.client.submit("a", priority=priority) for priority in range(10)]
        assert [queue.redis.xlen(stream) for stream in streams] == [1] * 10
        queue.worker()
        assert not any(handle.result().aborted for handle in handles)
        assert [queue.redis.xlen(stream) for stream in streams] == [0] * 10


def test_the_scaler_sees_what_a_run_has_yet_to_send(queue, tmp_path):
    triggers = manifest("autoscaler")["ScaledObject"]["spec"]["triggers"]
    [name] = [each["metadata"]["listName"] for each in triggers if each["type"] == "redis"]
    (tmp_path / "in.jsonl").write_text("".join(f'"a{n}"\n' for n in range(2500)))
    arguments = ["run", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl", "--window", 10]
    with start(*arguments, *queue.flags) as run:
        try:
            until(lambda: queue.redis.llen(name.replace("default", queue.name)) == 3)
        finally:
            run.kill()


@pytest.mark.parametrize(
    ("signal_name", "variables", "requeues", "status"),
    [
        ("USR1", {}, ["requeue 7"], 0),
        ("USR1", {"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "2"}, ["requeue 7_2"], 0),
        ("USR1", {"SCONTROL_STATUS": "1"}, ["requeue 7"], 1),
        ("TERM", {}, [], 3),
    ],
)
def test_the_slurm_script_drains_and_requeues_at_its_time_limit_but_not_when_cancelled(
    tmp_path, signal_name, variables, requeues, status
):
    script, log = DEPLOY / "slurm/workers.sbatch", tmp_path / "log"
    assert "#SBATCH --signal=B:USR1@" in script.read_text()
    mocks = {
        "dfastllm": "trap 'sleep 0.1; echo drained; exit 3' TERM; echo started\n"
        "for _ in {1..1000}; do sleep 0.05; done",
        "scontrol": 'echo "$@"; exit "${SCONTROL_STATUS:-0}"',
    }
    for name, text in mocks.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{text}\n")
        (tmp_path / name).chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.defpath}", "SLURM_JOB_ID": "7", **variables}
    with (
        log.open("w") as out,
        subprocess.Popen(["bash", script], env=environment, stdout=out) as job,
    ):
        until(log.read_text)
        job.send_signal(signal.Signals[f"SIG{signal_name}"])
    assert (log.read_text().splitlines(), job.returncode) == (
        ["started", "drained", *requeues],
        status,
    )


@pytest.mark.usefixtures("unmeasured")
@pytest.mark.parametrize("is_forked", [True, pytest.param(False, marks=pytest.mark.long)])
def test_the_slurm_script_works_a_job_off_and_exits(queue, tmp_path, is_forked):
    job = queue.client.submit_job(["a", "b", "c"])
    settings = {
        "DFASTLLM_MODEL": LLADA,
        "DFASTLLM_REDIS_URL": queue.url,
        "DFASTLLM_QUEUE": queue.name,
    }
    (tmp_path / "dfastllm").write_text('#!/bin/sh\necho "$@"\n')
    (tmp_path / "dfastllm").chmod(0o755)
    path = f"{tmp_path if is_forked else Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = os.environ | settings | {"IDLE_SECONDS": "0", "PATH": path}
    printed = check("bash", DEPLOY / "slurm/workers.sbatch", env=environment)
    if is_forked:
        assert dfastllm(*printed.split(), env=environment).returncode == 0
    assert job.status().completed == 3
