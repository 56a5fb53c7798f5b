"""What a fast path is checked with, and what it reports. `paths.py` lists them all."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from dfastllm.engine.kernels.attention import GIVEN_ROLE, Attend, AttentionMetadata
from dfastllm.engine.kernels.comparison import (
    TOLERANCE,
    Work,
    check_close,
    random_tensor,
    row_errors,
    seconds,
)
from dfastllm.engine.kv.pool import KVPool
from dfastllm.engine.models.geometry import BlockMask
from dfastllm.engine.models.model import Model
from dfastllm.engine.ragged import Ragged
from dfastllm.errors import describe
from dfastllm.settings import DFastLLMConfig

logger = logging.getLogger(__name__)

LAYER_KERNELS, EXPERT_KERNEL, TOP_TOKENS = "Layer kernels", "Expert kernel", "Top-p without a sort"
SAMPLING_KERNEL = "Sampling kernel"
_SEQUENCE_LENGTH = 16

# The positions that are fed, how many keys there are, and None for full attention.
SampleSequence = tuple[Sequence[int], int, BlockMask | None]

_8_BIT_ROUNDING = 3  # a change in an input's last bit can move its FP8 value by 6%
_MOST_ERROR = 0.5
_TRIES, _TRIES_WITH_EXPERTS = 4, 48


class NotApplicableError(Exception):
    """A fast path is not meant for this model, device or setting. That is no cause to warn."""


class WeightsChangedError(Exception):
    """A fast path failed after it had changed the weights, so they must be loaded again."""


class CheckedPath(NamedTuple):
    """A fast path that has passed its check: the model with it, and the fields of `Outcome`."""

    model: Model
    what: str
    error: float | None
    gain: float | None


@dataclass(slots=True)
class Outcome:
    """What became of one fast path.

    Attributes:
        name: What it is.
        is_on: Whether it is used.
        reason: What runs if it is on, and otherwise why it is not.
        error: How far its numbers are from the plain path's, as a share of their size.
        gain: The plain path's time over its own, on a sample of the work that it replaces.
    """

    name: str
    is_on: bool
    reason: str
    error: float | None = None
    gain: float | None = None


@dataclass
class WarmUp:
    """One start of a model.

    Attributes:
        config: Its settings.
        is_timed: Whether gains are measured, which slows the start.
        kernels: The paths and attention backends that have passed their trial in a child process.
        outcomes: By the path's name.
    """

    few_tokens, many_tokens = 32, 1024

    config: DFastLLMConfig
    is_timed: bool = False
    kernels: set[str] = field(default_factory=set)
    outcomes: dict[str, Outcome] = field(default_factory=dict)

    def seconds(self, work: Work) -> float | None:
        """Time some work, if gains are measured."""
        return seconds(work) if self.is_timed else None

    def gain(self, fast: Work, plain: Work | float | None) -> float | None:
        """Compare two works in time. Where a path replaces the plain one, give its `seconds`."""
        before = self.seconds(plain) if callable(plain) else plain
        return before and before / seconds(fast)

    def on(self, name: str, found: CheckedPath) -> None:
        """Record a path that is used."""
        self.outcomes[name] = Outcome(name, True, *found[1:])
        logger.debug("%s: %s", name, found.what)

    def off(self, name: str, reason: str) -> None:
        """Record a path that does not apply here."""
        self.outcomes[name] = Outcome(name, False, reason)

    def failed(self, name: str, cause: Exception | str, fallback: str) -> None:
        """Record a path that should have worked, and warn."""
        reason = describe(cause) if isinstance(cause, Exception) else cause
        logger.warning("%s cannot be used (%s), so %s", name, reason, fallback)
        self.off(name, reason)


def sample_metadata(sequences: Sequence[SampleSequence], slots: np.ndarray) -> AttentionMetadata:
    """Describe some sequences, which take the first of `slots` one after the other."""
    key_ends = [
        min(blocks.end(position), length) if blocks else length
        for fed, length, blocks in sequences
        for position in fed
    ]
    key_lengths = np.array([length for _, length, _ in sequences])
    return AttentionMetadata(
        queries=Ragged(np.array([len(fed) for fed, _, _ in sequences])),
        positions=np.concatenate([fed for fed, _, _ in sequences]),
        key_ends=np.array(key_ends),
        key_lengths=key_lengths,
        key_slots=slots[: key_lengths.sum()].astype(np.int32),
    )


class SamplePass(NamedTuple):
    """The arguments of `Model.hidden_states`, but for the pool."""

    token_ids: np.ndarray
    slots: np.ndarray
    metadata: AttentionMetadata
    read_rows: np.ndarray

    @classmethod
    def of(cls, model: Model, count: int, seed: int = 0, padding: int = 0) -> "SamplePass":
        """Return `count` random tokens in short sequences, which take the first slots.

        After them come `padding` more, each of which is a sequence.
        """
        starts, rows = range(0, count, _SEQUENCE_LENGTH), np.arange(count + padding)
        lengths = [min(_SEQUENCE_LENGTH, count - start) for start in starts] + [1] * padding
        metadata = sample_metadata([(range(n), n, None) for n in lengths], rows)
        if model.signal_size:
            metadata = replace(metadata, roles=rows % (GIVEN_ROLE + 1))
        token_ids = np.random.default_rng(seed).integers(model.tokenizer.size, size=len(rows))
        return cls(token_ids % model.vocab_size, rows, metadata, rows)

    @torch.inference_mode()
    def run(self, model: Model) -> torch.Tensor:
        """Run it on a pool of its own."""
        self.store_signals(model, pool := model.new_pool(len(self.slots)))
        return model.hidden_states(*self, pool)

    def store_signals(self, model: Model, pool: KVPool) -> None:
        """Give its tokens something to be conditioned on, if the model reads that."""
        if model.signal_size:
            count = len(self.slots)
            pool[-1][:count] = random_tensor(model.device, model.dtype, count, model.signal_size)


def check_bodies(fast: Model, plain: Model, count: int, num_layers: int | None = None) -> float:
    """Return the worst row's error between two bodies on `count` tokens, or raise.

    Rounding does not stay small by itself. Sharp attention multiplies it in every layer, so both
    are given the same attention. It can also send a token to another expert, so a row that differs
    is tried with other tokens: a fault stays in its row, and rounding does not.
    """
    return check_rows(plain, count, lambda sample: _body_errors(fast, plain, sample), num_layers)


def check_rows(
    model: Model,
    count: int,
    errors_of: Callable[[SamplePass], torch.Tensor],
    num_layers: int | None = None,
) -> float:
    """Return the worst row's error in a pass of `count` tokens, or raise if it is not rounding.

    The errors of the layers that ran, by default all, add up like the steps of a random walk.
    """
    modules = dict(model.module.named_modules())
    rounds_inputs = any(getattr(each, "quantize", None) for each in modules.values())
    has_experts = any(path.endswith(".experts") for path in modules)
    depth = num_layers or model.module.config.num_hidden_layers
    tolerance = TOLERANCE * (_8_BIT_ROUNDING if rounds_inputs else 1) * math.sqrt(max(1, depth / 2))
    tolerance, errors = min(tolerance, _MOST_ERROR), torch.empty(0)
    for seed in range(_TRIES_WITH_EXPERTS if has_experts else _TRIES):
        errors = torch.cat([errors, errors_of(SamplePass.of(model, count, seed))[None]])
        worst = errors.amin(dim=0).max()
        if not worst > tolerance:  # or NaN
            break
    # A fault may follow the tokens instead, and then each row escapes it in some try.
    check_close(errors.median(), _MOST_ERROR if has_experts else tolerance)
    return check_close(worst, tolerance)


def _body_errors(fast: Model, plain: Model, sample: SamplePass) -> torch.Tensor:
    """Return each row's largest error, in the output or in what any layer asks of attention."""
    attend = plain.attention(sample.metadata, plain.device)
    layers: list[tuple[torch.Tensor, torch.Tensor, int | None, torch.Tensor]] = []
    errors = []

    def scaled(query: torch.Tensor, scale: float | None) -> torch.Tensor:
        return query.float() * (scale or query.shape[2] ** -0.5)

    def record(
        query: torch.Tensor, cache: torch.Tensor, scale: float | None, window: int | None
    ) -> torch.Tensor:
        output = attend(query, cache, scale, window)
        layers.append((scaled(query, scale).cpu(), cache, window, output.clone()))
        return output

    def replay(
        query: torch.Tensor, cache: torch.Tensor, scale: float | None, window: int | None
    ) -> torch.Tensor:
        plain_query, plain_cache, plain_window, output = layers.pop(0)
        if window != plain_window:
            raise ValueError(f"a layer's window is {window}, and not {plain_window}")
        errors.append(row_errors(scaled(query, scale), plain_query))
        written = (each[: len(query)].unbind(1) for each in (cache, plain_cache))
        errors.extend(map(row_errors, *written))
        return output

    expected = sample.run(_attending_by(record, plain))
    errors.append(row_errors(sample.run(_attending_by(replay, fast)), expected))
    return torch.stack(errors).amax(dim=0)


def _attending_by(attend: Attend, model: Model) -> Model:
    backend: Any = lambda *_: attend  # noqa: E731
    return replace(model, attention=backend)


@contextmanager
def first_layers(model: Model) -> Iterator[int]:
    """Keep only the first layers, up to one past each kind of layer, and yield their number."""
    base, depth = model.module.base_model, model.module.config.num_hidden_layers
    path, layers = next(
        (path, each)
        for path, each in base.named_modules()
        if isinstance(each, torch.nn.ModuleList) and len(each) == depth
    )
    patterns = getattr(model.module.config, "layer_types", None) or [None] * depth
    kinds = [(type(getattr(layer, "mlp", None)), patterns[n]) for n, layer in enumerate(layers)]
    base.set_submodule(path, kept := layers[: max(map(kinds.index, kinds)) + 2])
    try:
        yield len(kept)
    finally:
        base.set_submodule(path, layers)
