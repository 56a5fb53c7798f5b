"""Rank 0. To the rest of the engine, a model that is split is one `Model`."""

import logging
import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import count
from typing import Any, TypeVar, cast

import numpy as np
import psutil
import torch
from torch.nn.functional import pad

from dfastllm.engine.kernels.attention import AttentionMetadata
from dfastllm.engine.kv.pool import KVPool
from dfastllm.engine.models.hardware import pick_device, pick_dtype, upload
from dfastllm.engine.models.loader import load_failure
from dfastllm.engine.models.model import Model
from dfastllm.engine.parallel.collectives import open_store
from dfastllm.engine.parallel.group import Group
from dfastllm.engine.parallel.rank import Rank, RankError
from dfastllm.engine.parallel.shard import Shard
from dfastllm.engine.warmup.checks import WarmUp
from dfastllm.errors import ModelLoadError
from dfastllm.settings import DFastLLMConfig

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Leader:
    """Has the followers do what its own rank does. They end when it is no longer used."""

    def __init__(self, rank: Rank, group: Group) -> None:
        self.rank, self.group = rank, group
        self._lock = threading.Lock()
        self._keys = count()
        self._pools: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        group.on_end = rank.collectives.disconnect
        weakref.finalize(self, group.close)

    def call(self, name: str, *arguments: Any, own: Callable[[], T]) -> tuple[T, list[Any]]:
        """Call a method of each `Follower` while `own` runs here, and return all the results.

        Raises:
            RankError: If a rank failed, and other calls can follow.
            GroupError: If none can.
        """
        with self._lock:
            self.group.check()
            try:
                self.group.send(name, *arguments)
                result = _attempt(own)
                results = self.group.receive()
            except Exception as error:
                raise self.group.fail(error) from None
            except BaseException:  # Ctrl-C
                self.group.close()
                raise
        _raise_any([result, *results])
        return cast(T, result), results

    def new_pool(self, num_slots: int) -> KVPool:
        """Make a pool on every rank."""
        key, own = next(self._keys), partial(self.rank.new_pool, num_slots)
        pool, _ = self.call("new_pool", key, num_slots, list(self._pools), own=own)
        self._pools[key] = pool[0]
        return pool

    def key_of(self, pool: KVPool) -> int:
        """Return what the followers call their parts of a pool."""
        return next(key for key, first in self._pools.items() if first is pool[0])


@dataclass(frozen=True, kw_only=True)
class SplitModel(Model):
    """The leader's part, whose methods give what the whole model would."""

    leader: Leader

    def slots_that_fit(self) -> int:
        """Return what fits on the rank that has the least room."""
        own, others = self.leader.call("slots_that_fit", own=self.leader.rank.slots_that_fit)
        return min([own, *map(int, others)])

    def new_pool(self, num_slots: int) -> KVPool:
        """Reserve memory on every rank, and return the leader's."""
        return self.leader.new_pool(num_slots)

    def hidden_states(
        self,
        token_ids: np.ndarray,
        slots: np.ndarray,
        metadata: AttentionMetadata,
        read_rows: np.ndarray,
        pool: KVPool,
    ) -> torch.Tensor:
        """Send a pass to the followers, and run the body with them."""
        inputs = token_ids, slots, metadata, read_rows
        own = partial(self.leader.rank.hidden_states, *inputs, pool)
        return self.leader.call("hidden_states", inputs, self.leader.key_of(pool), own=own)[0]

    def uncapped_logits(
        self, hidden: torch.Tensor, token_ids: np.ndarray | None = None
    ) -> torch.Tensor:
        """Gather each rank's logits."""
        rank = self.leader.rank
        # Each rank multiplies the rows at these places, and only the owner's result is kept.
        places = None if token_ids is None else token_ids % rank.num_tokens
        width = rank.num_tokens if places is None else len(places)
        parts = hidden.new_empty(self.num_ranks, len(hidden), width, dtype=torch.float32)
        own = partial(rank.logits, hidden.contiguous(), places, list(parts))
        self.leader.call("logits", len(hidden), places, own=own)
        if token_ids is not None:
            owners = upload(token_ids // rank.num_tokens, self.device)
            return parts.gather(0, owners.expand(1, len(hidden), -1))[0]
        held = (max(0, self.vocab_size - n * rank.num_tokens) for n in range(self.num_ranks))
        return torch.cat([part[:, :size] for part, size in zip(parts, held, strict=True)], dim=1)

    def embeddings(self, token_ids: np.ndarray) -> torch.Tensor:
        """Have each rank look up its own tokens."""
        own = partial(self.leader.rank.embeddings, token_ids)
        return self.leader.call("embeddings", token_ids, own=own)[0]

    def expected_embedding(self, probs: torch.Tensor) -> torch.Tensor:
        """Have each rank weigh its own tokens' embeddings."""
        rank = self.leader.rank
        padded = pad(probs.to(self.dtype), (0, self.num_ranks * rank.num_tokens - self.vocab_size))
        parts = [part.contiguous() for part in padded.split(rank.num_tokens, dim=1)]
        own = partial(rank.expected_embedding, torch.empty_like(parts[0]), parts)
        return self.leader.call("expected_embedding", len(probs), own=own)[0]

    def check_ranks(self) -> None:
        """Raise if the group has ended."""
        self.leader.group.check()

    def on_rank_lost(self, callback: Callable[[str], object]) -> None:
        """See `Model.on_rank_lost`."""
        group = self.leader.group
        group.ending.add_done_callback(lambda end: group.is_closed or callback(end.result()))

    def close(self) -> None:
        """End the followers."""
        self.leader.group.close()


def start_split_model(warm_up: WarmUp) -> SplitModel:
    """Load a part here and each other one in a process of its own, and join them.

    Raises:
        ModelLoadError: For any failure.
    """
    config = warm_up.config
    try:
        configs = configs_of_ranks(config)
    except ModelLoadError as error:
        raise load_failure(config, None, error) from None
    group = Group(len(configs))

    def start_followers() -> None:
        group.start()
        for rank, own in enumerate(configs[1:], 1):
            group.send("load", own, rank, rank=rank)

    try:
        own = replace(warm_up, config=configs[0])  # it shares the outcomes
        rank = Rank(own, Shard(0, len(configs), start_followers))
        try:
            leader = _join(rank, group)
        except Exception as error:
            raise load_failure(config, rank.model.family, error) from error
    except BaseException:
        group.close()
        raise
    logger.info("It is split over %s", ", ".join(own.device for own in configs))
    return SplitModel(**{f.name: getattr(rank.model, f.name) for f in fields(Model)}, leader=leader)


def _join(rank: Rank, group: Group) -> Leader:
    try:
        results = group.receive()
    except (EOFError, OSError) as error:
        raise group.fail(error) from None
    _raise_any(results)
    for number, (fingerprint, sums, warnings) in enumerate(results, 1):
        for warning in warnings:
            logger.warning("Rank %d: %s", number, warning)
        if fingerprint != rank.model.fingerprint:
            raise ModelLoadError(f"rank {number} read other weights: its files must have changed")
        if sums != rank.sums:
            raise ModelLoadError(f"ranks 0 and {number} do not run the same kind of layers")
    leader, store = Leader(rank, group), open_store()
    leader.call("connect", store.port, own=partial(rank.connect, store))
    group.is_loading = False
    return leader


def _attempt(work: Callable[[], T]) -> T | RankError:
    try:
        return work()
    except RankError as error:
        return RankError(*error.args)  # without the traceback, which holds tensors


def _raise_any(results: list[Any]) -> None:
    for result in results:
        if isinstance(result, RankError):
            # A copy: a cycle through its traceback would keep the failed pass's tensors.
            raise RankError(*result.args)


def configs_of_ranks(config: DFastLLMConfig) -> list[DFastLLMConfig]:
    """Return the settings of each rank, the leader's first.

    Raises:
        ModelLoadError: If the settings or this machine do not allow a split.
    """
    if config.compile:
        raise ModelLoadError("--compile does not work with --tensor-parallel: leave one out")
    devices = _devices(config.device, config.tensor_parallel)
    backend = "nccl" if devices[0].type == "cuda" else "gloo"
    if not (torch.distributed.is_available() and torch.distributed.is_backend_available(backend)):
        raise ModelLoadError(f"--tensor-parallel needs {backend}, which this build of torch lacks")
    shared = {
        "dtype": str(pick_dtype(config.dtype, devices[0])).removeprefix("torch."),
        "threads": config.threads or _share_of_cores(len(devices)),
    }
    return [config.model_copy(update={**shared, "device": str(each)}) for each in devices]


def _devices(names: str, num_ranks: int) -> list[torch.device]:
    """`names` has one device for each rank, or only the first rank's."""
    devices, flag = [pick_device(name) for name in names.split(",")], "--tensor-parallel"
    first = devices[0]
    if {each.type for each in devices} not in ({"cpu"}, {"cuda"}):
        raise ModelLoadError(f"{flag} needs CUDA GPUs only, or --device cpu")
    if len(devices) == 1 and first.type == "cpu":
        return devices * num_ranks
    if len(devices) == 1:
        if (left := torch.cuda.device_count() - first.index) < num_ranks:
            raise ModelLoadError(
                f"{flag} {num_ranks} needs {num_ranks} GPUs, and from {first} on this machine "
                f"has {left}"
            )
        return [torch.device("cuda", first.index + rank) for rank in range(num_ranks)]
    if len(devices) != num_ranks or (first.type == "cuda" and len(set(devices)) < num_ranks):
        raise ModelLoadError(f"{flag} {num_ranks} needs a device for each rank, and got {names}")
    return devices


def _share_of_cores(num_ranks: int) -> int:
    """Ranks wait for each other many times in a pass, so they must not compete for cores."""
    cores = psutil.cpu_count(logical=False) or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    return max(1, min(torch.get_num_threads(), cores // num_ranks))
