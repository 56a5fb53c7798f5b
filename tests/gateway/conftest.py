from types import SimpleNamespace

import pytest

# The forked gateways find it imported, so coverage counts its definitions only here.
import dfastllm_producer.gateway.server  # noqa: F401
from tests.gateway.scripted_model import scripted_checkpoint
from tests.gateway.support import KEY, OTHER_KEY, GatewayProcess
from tests.support.queues import Queue
from tests.support.waiting import until


@pytest.fixture(scope="package")
def queues(server):
    """`quick` and `slow` have a worker each, `empty` never has one. All must end with no leak."""
    with Queue(server) as quick, Queue(server) as slow, Queue(server) as empty:
        workers = [
            quick.worker(wait=False),
            slow.worker("--max-batch-size", 2, wait=False, step_seconds=0.01, poison="raise"),
        ]
        until(lambda: all(worker.is_ready for worker in workers))
        yield quick, slow, empty


@pytest.fixture(scope="package")
def fleet(queues):
    """Two gateways in front of the same queues."""
    quick, slow, empty = queues
    flags = [*quick.flags, "--queue", f"slow={slow.name}", "--queue", f"asleep={empty.name}"]
    keys = ["--api-key", KEY, "--api-key", OTHER_KEY]
    variables = {"DFASTLLM_API_KEY": f"{OTHER_KEY},{KEY}"}
    constants = {"gateway.completion_response._KEEP_ALIVE_SECONDS": 0.1}
    with (
        GatewayProcess(*flags, *keys) as first,
        GatewayProcess(*flags, environment=variables, constants=constants) as second,
    ):
        yield first, second
        until(lambda: not any(queue.leaks() for queue in queues))


@pytest.fixture(scope="package")
def scripted(server, tmp_path_factory):
    """A gateway whose model, "scripted", is causal, thinks and calls tools."""
    folder = tmp_path_factory.mktemp("scripted") / "model"
    stock = scripted_checkpoint(folder)
    with Queue(server) as queue:
        flags = ["--redis-url", queue.url, "--queue", f"scripted={queue.name}", "--api-key", KEY]
        with GatewayProcess(*flags) as gateway:
            queue.worker("--model", folder)
            yield SimpleNamespace(
                gateway=gateway, client=gateway.client, queue=queue, folder=folder, stock=stock
            )
            until(lambda: not queue.leaks())


@pytest.fixture
def gateway(fleet):
    return fleet[0]


@pytest.fixture
def client(gateway):
    return gateway.client


@pytest.fixture
def quick(queues):
    return queues[0]


@pytest.fixture
def slow(queues):
    return queues[1]


@pytest.fixture
def empty(queues):
    return queues[2]
