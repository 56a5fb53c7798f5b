"""The work that every rank does in step with the others, and how a follower is told of it."""

import gc
import logging
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from logging.handlers import BufferingHandler
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers.utils.logging import disable_progress_bar

from dfastllm.engine.kernels.attention import AttentionMetadata
from dfastllm.engine.kv.pool import KVPool
from dfastllm.engine.models.hardware import is_out_of_memory, tokens_that_fit
from dfastllm.engine.models.loader import load_failure, load_model
from dfastllm.engine.parallel.collectives import (
    CollectiveError,
    Collectives,
    Store,
    add_sums,
    join_store,
)
from dfastllm.engine.parallel.shard import Shard
from dfastllm.engine.warmup.checks import SamplePass, WarmUp
from dfastllm.engine.warmup.startup import with_fast_paths
from dfastllm.errors import ModelLoadError, describe
from dfastllm.settings import DFastLLMConfig

_SAMPLE_TOKENS, _SAMPLE_ROWS = 3, 2
_MOST_WARNINGS = 1000


class RankError(RuntimeError):
    """One rank could not do its work. The ranks are still in step, so other work can follow."""


class Sum(NamedTuple):
    """One of the body's sums. It has a row for each token, or only for those that are read."""

    is_of_read_rows: bool
    dtype: torch.dtype


class Rank:
    """Loads one part of a model, and tries the fast paths on it.

    Attributes:
        model: The part. Its logits are those of its own tokens.
        sums: The all-reduces in a run of the body, which must be the same on every rank.
        num_tokens: The rows of the embedding and the head that each rank has.

    Raises:
        ModelLoadError: For any failure.
    """

    def __init__(self, warm_up: WarmUp, shard: Shard) -> None:
        model = load_model(warm_up.config, shard)
        self.collectives = Collectives(shard.rank, shard.num_ranks)
        self.num_tokens = -(-model.vocab_size // shard.num_ranks)
        try:
            with torch.accelerator.device_index(model.device.index):
                num_sums = add_sums(model.module, self.collectives)
                self.model = with_fast_paths(model, warm_up)
                self.sums = self._record_sums(num_sums)
        except Exception as error:
            raise load_failure(warm_up.config, model.family, error) from error

    def connect(self, store: Store) -> None:
        """Join the other ranks."""
        with torch.accelerator.device_index(self.model.device.index):
            self.collectives.connect(store, self.model.device)

    def slots_that_fit(self) -> int:
        """See `Model.slots_that_fit`. The ranks on a CPU share its memory."""
        model = self.model
        sharers = model.num_ranks if model.device.type == "cpu" else 1
        with self._in_step([]):
            return tokens_that_fit(model.slot_bytes * sharers, model.device)

    def new_pool(self, num_slots: int) -> KVPool:
        """See `Model.new_pool`."""
        with self._in_step([]):
            return self.model.new_pool(num_slots)

    def hidden_states(
        self,
        token_ids: np.ndarray,
        slots: np.ndarray,
        metadata: AttentionMetadata,
        read_rows: np.ndarray,
        pool: KVPool,
    ) -> torch.Tensor:
        """See `Model.hidden_states`. Every rank gets the whole result."""
        rows = {False: len(token_ids), True: max(1, len(read_rows))}
        with self._in_step([partial(self._sum_zeros, rows[of], dtype) for of, dtype in self.sums]):
            return self.model.hidden_states(token_ids, slots, metadata, read_rows, pool)

    def logits(
        self, hidden: torch.Tensor, places: np.ndarray | None, parts: list[torch.Tensor] | None
    ) -> None:
        """Fill the leader's `parts` with each rank's logits for the leader's `hidden`."""
        share, gather = partial(self.collectives.broadcast, hidden), self.collectives.gather
        width = self.num_tokens if places is None else len(places)
        zeros = partial(hidden.new_zeros, len(hidden), width, dtype=torch.float32)
        with self._in_step([share, lambda: gather(zeros(), parts)]):
            gather(self.model.uncapped_logits(share(), places).contiguous(), parts)

    def embeddings(self, token_ids: np.ndarray) -> torch.Tensor:
        """See `Model.embeddings`. Every rank gets the whole result."""
        with self._in_step([partial(self._sum_zeros, len(token_ids), self.model.dtype)]):
            return self.model.embeddings(token_ids)

    def expected_embedding(
        self, own: torch.Tensor, parts: list[torch.Tensor] | None
    ) -> torch.Tensor:
        """See `Model.expected_embedding`. The leader's `parts` fill each rank's `own`."""
        share = partial(self.collectives.scatter, own, parts)
        with self._in_step([share, partial(self._sum_zeros, len(own), own.dtype)]):
            share()
            return self.collectives.sum(self.model.expected_embedding(own))

    @contextmanager
    def _in_step(self, stand_ins: Sequence[Callable[[], object]]) -> Iterator[None]:
        """If the work fails, make its remaining collectives with zeros, or the others would wait.

        Raises:
            RankError: Once that is done. After any other error, the group must end.
        """
        calls = self.collectives.calls
        calls.clear()
        with torch.inference_mode(), torch.accelerator.device_index(self.model.device.index):
            try:
                yield
            except CollectiveError:
                raise
            except Exception as error:
                traceback.clear_frames(error.__traceback__)  # they hold the work's tensors
                for stand_in in stand_ins[len(calls) :]:
                    stand_in()
                what = "ran out of memory" if is_out_of_memory(error) else "failed"
                raise RankError(f"rank {self.collectives.rank} {what}: {describe(error)}") from None

    def _sum_zeros(self, rows: int, dtype: torch.dtype) -> None:
        shape = rows, self.model.module.config.hidden_size
        self.collectives.sum(torch.zeros(shape, dtype=dtype, device=self.model.device))

    def _record_sums(self, expected: int) -> list[Sum]:
        sample, calls = SamplePass.of(self.model, _SAMPLE_TOKENS), self.collectives.calls
        calls.clear()
        sample._replace(read_rows=sample.read_rows[:_SAMPLE_ROWS]).run(self.model)
        if len(calls) != expected:
            raise ModelLoadError(f"a pass made {len(calls)} sums over the ranks, not {expected}")
        return [Sum(shape[-2] == _SAMPLE_ROWS, dtype) for shape, dtype in calls]


class Loaded(NamedTuple):
    """What a follower has, for the leader to compare with its own; and its warm-up's warnings."""

    fingerprint: str
    sums: list[Sum]
    warnings: list[str]


class Follower:
    """A rank other than the leader, which calls its methods by name. It knows of no request."""

    def __init__(self) -> None:
        self._rank: Rank
        self._pools: dict[int, KVPool] = {}

    def load(self, config: DFastLLMConfig, rank: int) -> Loaded:
        """Load this rank's part."""
        disable_progress_bar()
        # The leader logs them, in the way that its program wants.
        handler, logger = BufferingHandler(_MOST_WARNINGS), logging.getLogger("dfastllm")
        handler.addFilter(lambda record: record.name.endswith(".warmup.checks"))
        logger.addHandler(handler)
        try:
            self._rank = Rank(WarmUp(config), Shard(rank, config.tensor_parallel))
        except ModelLoadError as error:
            reason = error.message.removeprefix(f"cannot load {config.model}: ")
            raise RankError(f"rank {rank}: {reason}") from None
        gc.collect()
        gc.freeze()  # every rank would wait while a collection walks torch's objects
        warnings = [record.getMessage() for record in handler.buffer]
        return Loaded(self._rank.model.fingerprint, self._rank.sums, warnings)

    def connect(self, port: int) -> None:
        """Join the other ranks."""
        self._rank.connect(join_store(port))

    def slots_that_fit(self) -> int:
        """Return how large a pool could be here."""
        return self._rank.slots_that_fit()

    def new_pool(self, key: int, num_slots: int, in_use: list[int]) -> None:
        """Make a pool, after freeing those that the leader no longer has."""
        self._pools = {each: self._pools[each] for each in in_use}
        self._pools[key] = self._rank.new_pool(num_slots)

    def hidden_states(self, inputs: tuple[Any, Any, Any, Any], key: int) -> None:
        """Run the body."""
        self._rank.hidden_states(*inputs, self._pools[key])

    def logits(self, num_rows: int, places: Any) -> None:
        """Run the head."""
        hidden = self._empty(num_rows, self._rank.model.module.config.hidden_size)
        self._rank.logits(hidden, places, None)

    def embeddings(self, token_ids: Any) -> None:
        """Look up this rank's tokens."""
        self._rank.embeddings(token_ids)

    def expected_embedding(self, num_rows: int) -> None:
        """Weigh this rank's tokens."""
        self._rank.expected_embedding(self._empty(num_rows, self._rank.num_tokens), None)

    def _empty(self, *shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=self._rank.model.dtype, device=self._rank.model.device)


def follow(leader: Connection) -> None:
    """Answer each of the leader's calls with its result or its `RankError`. Others are raised."""
    follower = Follower()
    while True:
        name, arguments = leader.recv()
        try:
            leader.send(getattr(follower, name)(*arguments))
        except RankError as error:
            leader.send(error)
