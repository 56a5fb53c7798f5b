"""A rank's calls of torch.distributed: NCCL between GPUs, and gloo between CPUs."""

import os
import socket
from datetime import timedelta
from typing import Any, TypeAlias

import torch

from dfastllm.errors import describe

# What it has depends on how torch was built, so it has no types.
dist: Any = torch.distributed
Store: TypeAlias = Any

_LOOPBACK = "127.0.0.1"
_LEADER = 0
_MEETING_TIME, _COLLECTIVE_TIME = timedelta(minutes=1), timedelta(minutes=10)
# NCCL has no other way to be told. Within a host, its data goes by NVLink, PCIe or shared memory.
_NCCL_VARIABLES = {
    "NCCL_SOCKET_IFNAME": "=lo",
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": "1",
    "NCCL_RAS_ENABLE": "0",
    # Torch's default. Some other values cancel a collective and let its garbage through.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "3",
}


class CollectiveError(RuntimeError):
    """The ranks are no longer in step, and never will be again."""


def open_store() -> Store:
    """Return where the ranks meet. Left to itself, a store would listen on every address."""
    listener = socket.create_server((_LOOPBACK, 0))
    return dist.TCPStore(
        _LOOPBACK,
        listener.getsockname()[1],
        is_master=True,
        timeout=_MEETING_TIME,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def join_store(port: int) -> Store:
    """Return the leader's store."""
    return dist.TCPStore(_LOOPBACK, port, timeout=_MEETING_TIME)


class Collectives:
    """Until `connect` they do nothing, so a rank can try its fast paths at its own pace.

    They use a group of their own, and leave torch's default one to the program.

    Attributes:
        calls: The shape and type of each tensor that was given since this was last cleared.
    """

    def __init__(self, rank: int, num_ranks: int) -> None:
        self.rank, self.num_ranks = rank, num_ranks
        self.calls: list[tuple[torch.Size, torch.dtype]] = []
        self.is_connected = False
        self._backend: Any = None

    def connect(self, store: Store, device: torch.device) -> None:
        """Join the other ranks, and check that each collective gives the right numbers."""
        make = _nccl if device.type == "cuda" else _gloo
        self._backend, self.is_connected = make(store, self.rank, self.num_ranks), True
        numbers = torch.arange(1.0, self.num_ranks + 1, device=device)
        own, returned = torch.zeros(1, device=device), torch.zeros_like(numbers)
        is_leader = self.rank == _LEADER
        self.scatter(own, list(numbers.split(1)) if is_leader else None)
        self.gather(self.sum(own.clone()) + own, list(returned.split(1)) if is_leader else None)
        if not torch.equal(self.broadcast(returned), numbers.sum() + numbers):
            raise CollectiveError("the ranks' trial of their collectives gave wrong numbers")

    def disconnect(self) -> None:
        """Free the group. Any thread may, and a GPU that waits for a dead rank then goes on."""
        backend, self._backend = self._backend, None
        if backend is not None:
            backend.abort()

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the sum of all the ranks' tensors. It may overwrite this one."""
        tensor = tensor.contiguous()
        self._call("allreduce", tensor, [tensor])
        return tensor

    def broadcast(self, tensor: torch.Tensor) -> torch.Tensor:
        """Fill a contiguous tensor with the leader's, and return it."""
        self._call("broadcast", tensor, tensor, _LEADER)
        return tensor

    def gather(self, own: torch.Tensor, parts: list[torch.Tensor] | None) -> None:
        """Fill the leader's `parts` with each rank's tensor."""
        self._call("gather", own, [parts] if parts else [], [own], _rooted(dist.GatherOptions()))

    def scatter(self, own: torch.Tensor, parts: list[torch.Tensor] | None) -> None:
        """Fill each rank's tensor with one of the leader's `parts`."""
        self._call("scatter", own, [own], [parts] if parts else [], _rooted(dist.ScatterOptions()))

    def _call(self, name: str, own: torch.Tensor, *arguments: Any) -> None:
        self.calls.append((own.shape, own.dtype))
        if not self.is_connected:
            return
        if (backend := self._backend) is None:
            raise CollectiveError("the ranks have been disconnected")
        try:
            getattr(backend, name)(*arguments).wait()  # on a GPU, only its stream waits
        except Exception as error:
            raise CollectiveError(f"{name} failed: {describe(error)}") from None


def _rooted(options: Any) -> Any:
    options.rootRank = _LEADER
    return options


def _gloo(store: Store, rank: int, num_ranks: int) -> Any:
    # Without these options, gloo listens on the address that the host's name has.
    gloo = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname=_LOOPBACK)], _MEETING_TIME
    backend = gloo(store, rank, num_ranks, options)
    backend.set_timeout(_COLLECTIVE_TIME)
    return backend


def _nccl(store: Store, rank: int, num_ranks: int) -> Any:
    os.environ.update(_NCCL_VARIABLES)
    os.environ.pop("NCCL_COMM_ID", None)  # an address to listen on
    return dist.ProcessGroupNCCL(store, rank, num_ranks, _COLLECTIVE_TIME)
