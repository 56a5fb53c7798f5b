"""Copy a checkpoint's tensors into their places in the model, a few rows at a time."""

import hashlib
import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors import safe_open
from transformers import PreTrainedModel
from transformers.utils.logging import tqdm

from dfastllm.engine.kernels.packed import Packed
from dfastllm.engine.models.catalog import Family
from dfastllm.engine.weights.adapter import Adapter
from dfastllm.errors import ModelLoadError

# Heads for other tasks, and constants that older checkpoints stored.
_UNUSED = re.compile(
    r"\.pooler\.|\.seq_relationship\.|\.position_ids$|\.inv_freq$|\.h\.\d+\.attn\.(masked_)?bias$"
)
_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")
_COPY_ELEMENTS, _ELEMENTS_FOR_A_NAME = 2**22, 2**13
_DIGEST_ELEMENTS = 256  # from the start of each piece
_RANDOM_DEVIATION = 0.02

# Takes each weight once it is whole, and any scales that it was stored with.
OnFilled = Callable[[torch.Tensor, torch.Tensor | None], None]


def tied_groups(module: PreTrainedModel) -> list[list[str]]:
    """Return the names of each weight that has several."""
    names: dict[int, list[str]] = defaultdict(list)
    for name, weight in module.named_parameters(remove_duplicate=False):
        names[id(weight)].append(name)
    return [group for group in names.values() if len(group) > 1]


class Placement:
    """Maps a checkpoint's weight names to the model's memory, and notices what is left out."""

    def __init__(self, module: PreTrainedModel, family: Family) -> None:
        self._family = family
        self._tensors: dict[str, torch.Tensor] = dict(module.state_dict(keep_vars=True))
        # Counted by tensor, not by name: tied weights are stored under one of their names.
        self._filled: Counter[int] = Counter()

    def claim(self, stored_name: str) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Return each weight, and the view of it, that a stored tensor's rows fill, in order."""
        name, unused = self._family.renamed(stored_name), self._family.unused_weights
        if _UNUSED.search(name) or (unused and re.search(unused, name)):
            return []
        try:
            places = self._places(name)
        except (KeyError, IndexError):
            raise ModelLoadError(f"its weight {stored_name} has no place in the model") from None
        for whole, view in places:
            self._filled[id(whole)] += view.numel()
        return [(whole, view.detach()) for whole, view in places]

    def is_complete(self, weight: torch.Tensor) -> bool:
        """Return whether a weight has been claimed in full."""
        return self._filled[id(weight)] >= weight.numel()

    def check_complete(self) -> None:
        """Raise if any of the model's weights has not been claimed in full."""
        missing = [name for name, t in self._tensors.items() if not self.is_complete(t)]
        if missing:
            raise ModelLoadError(f"it lacks {len(missing)} weights, such as {missing[0]}")

    def _places(self, name: str) -> list[tuple[torch.Tensor, torch.Tensor]]:
        if match := _EXPERT.fullmatch(name):
            # Transformers stacks the experts, each with its gate rows above its up rows.
            experts, number, part = match[1], int(match[2]), match[3]
            if part == "down":
                stack = self._tensors[f"{experts}.down_proj"]
                return [(stack, stack[number])]
            stack = self._tensors[f"{experts}.gate_up_proj"]
            return [(stack, stack[number].chunk(2)[part == "up"])]
        fused = ".qkv_proj." in name
        names = [name.replace(".qkv_", f".{part}_") for part in "qkv"] if fused else [name]
        return [(self._tensors[each], self._tensors[each]) for each in names]


class Part(NamedTuple):
    """Some of a piece's numbers, and the view of a weight that they fill."""

    source: tuple[slice, ...]
    destination: torch.Tensor
    weight: torch.Tensor

    def within(self, packed: Packed) -> Packed:
        """Return the same view of the weight's packed form."""
        offset = int(self.destination.storage_offset())
        *expert, row, column = map(int, np.unravel_index(offset, self.weight.shape))
        height, width = self.destination.shape
        return packed.at(*expert, slice(row, row + height)).columns(slice(column, column + width))


# Given a weight of the whole model and a piece of it, says what this process holds of that piece.
Locate = Callable[[torch.Tensor, torch.Tensor], list[Part]]


def in_place(whole: torch.Tensor, piece: torch.Tensor) -> list[Part]:
    """See `Locate`: all of a piece goes where it lies."""
    return [Part((slice(0, len(piece)),), piece, whole)]


class Piece(NamedTuple):
    """Some rows of a stored tensor, whose whole shape is given."""

    name: str
    shape: list[int]
    rows: slice
    parts: list[Part]

    def rows_and_columns(self, source: tuple[slice, ...]) -> tuple[slice, ...]:
        """Return where some of its numbers lie in the stored matrix, or stack."""
        rows = range(self.rows.start, self.rows.stop)[source[0]]
        others = source[1:] or (slice(None),) * max(1, len(self.shape) - 1)
        return slice(rows.start, rows.stop), *others


class StoredWeights:
    """How a checkpoint's files hold its weights. These are plain floats."""

    def is_auxiliary(self, name: str) -> bool:
        """Return whether a stored tensor only helps to read another."""
        return False

    def open(self, files: Sequence[Path]) -> None:
        """Read the auxiliary tensors. One may lie in another shard than its weight."""

    def forget(self, name: str) -> None:
        """Free the auxiliary tensors of a stored one, which has been read."""

    def weight_name(self, name: str) -> str:
        """Return what a stored tensor would be called if it held plain floats."""
        return name

    def weight_shape(self, name: str, shape: list[int]) -> list[int]:
        """Return the shape that it would have then."""
        return shape

    def packed_names(self, meta_module: PreTrainedModel, family: Family) -> set[str]:
        """Return a model's weights that are held as stored; until `open`, going by the config."""
        return set()

    def empty(self, shape: Sequence[int], device: torch.device) -> Packed:
        """Return the memory for one of `packed_names`."""
        raise NotImplementedError

    def packed(self, piece: Piece, stored: torch.Tensor, source: tuple[slice, ...]) -> Packed:
        """Return some of the numbers of one of `packed_names`, as they are stored."""
        raise NotImplementedError

    def values(
        self, piece: Piece, stored: torch.Tensor, source: tuple[slice, ...], part: Part | None
    ) -> torch.Tensor:
        """Return some of a piece's numbers as floats. They are bound for `part`, if it is given."""
        return stored[source]

    def take_scales(self, weight: torch.Tensor) -> torch.Tensor | None:
        """Return the scales with which a weight that has been read packs to what was stored."""
        return None

    def is_fastest_packed(self, device: torch.device) -> bool:
        """Return whether a device would rather keep them in their format than expand them."""
        return False

    @property
    def keeps_values(self) -> bool:
        """Whether `take_scales` knows every matrix that was packed, so the others were not."""
        return False


def randomise(
    module: PreTrainedModel,
    device: torch.device,
    on_filled: OnFilled | None,
    packed: Mapping[int, Packed] | None = None,
) -> str:
    """Fill the module with seeded noise, drawn on `device`, and return its digest."""
    generator = torch.Generator(device).manual_seed(0)
    for name, weight in list(module.named_parameters()):
        if packed and id(weight) in packed:
            randomise_packed(packed[id(weight)], generator)
            continue
        if weight.device != device:
            weight.data = torch.empty_like(weight, device=device)
        if weight.dim() > 1:
            weight.normal_(0, _RANDOM_DEVIATION, generator=generator)
        else:
            weight.fill_(not name.endswith("bias"))
        if on_filled:
            on_filled(weight, None)
    return "random"


def randomise_packed(packed: Packed, generator: torch.Generator) -> None:
    """Fill a matrix of 4 bits with noise, whose mean is 0 and whose scales all differ."""
    values, scales, groups = packed
    assert scales is not None and groups is not None
    # As INT4, a nibble of 0 is -8, which has no opposite. These bytes have no such nibble.
    values.random_(16, 256, generator=generator)
    values.add_(values & 15 == 0, alpha=8)
    if groups.dtype == torch.uint8:
        groups.random_(0x30, 0x40, generator=generator)  # from 0.5 to 2, in E4M3
    else:
        groups.uniform_(0.5, 1.5, generator=generator)
    scales.uniform_(0.5, 1.5, generator=generator).mul_(_RANDOM_DEVIATION / 4)


def load_weights(
    module: PreTrainedModel,
    family: Family,
    files: Sequence[Path],
    on_filled: OnFilled | None = None,
    storage: StoredWeights | None = None,
    adapter: Adapter | None = None,
    locate: Locate | None = None,
    packed: Mapping[int, Packed] | None = None,
) -> str:
    """Fill the module, and return a digest that tells these weights from others.

    With `locate`, the module is the whole model, on the meta device. The digest is the same.
    `packed` is filled in place of some weights, by their ids. `storage` must be open.
    """
    placement, storage = Placement(module, family), storage or StoredWeights()
    plans = {
        path: deque(_plan_shard(path, placement, locate or in_place, storage)) for path in files
    }
    placement.check_complete()
    if adapter:
        tied = {name for group in tied_groups(module) for name in group}
        adapter.check_fit(_shapes(files, family), tied)
    samples: dict[str, bytes] = {}

    def copy(piece: Piece, stored: torch.Tensor) -> None:
        # Taken before the cast, so that workers with different dtypes agree.
        first_rows = (slice(0, -(-_DIGEST_ELEMENTS // stored[0].numel())),)
        values = storage.values(piece, stored, first_rows, None)
        sample = values.flatten()[:_DIGEST_ELEMENTS].float().numpy().tobytes()
        samples[piece.name] = hashlib.sha256(samples.get(piece.name, b"") + sample).digest()
        for part in piece.parts:
            source = part.source
            if packed and id(part.weight) in packed:
                own = storage.packed(piece, stored, source)
                for into, tensor in zip(part.within(packed[id(part.weight)]), own, strict=True):
                    into.copy_(tensor)  # type: ignore[union-attr,arg-type]
                continue
            values = storage.values(piece, stored, source, part)
            if adapter:
                name = family.renamed(piece.name)
                values = adapter.merge(name, piece.rows_and_columns(source), values)
            part.destination.copy_(values)
        if piece.rows.stop == piece.shape[0]:
            storage.forget(piece.name)

    parts = [part for plan in plans.values() for piece in plan for part in piece.parts]
    parts_left = Counter(id(part.weight) for part in parts)
    total = sum(part.destination.nbytes for part in parts)
    del parts  # their views would keep each weight's memory after it has been quantized
    bar = tqdm(desc="Loading", total=total, unit="B", unit_scale=True, leave=False, disable=None)
    with bar as progress:
        for path, pieces in plans.items():
            num_names = len({piece.name for piece in pieces})
            while pieces:
                for _, destination, weight in _copy_some(path, pieces, num_names, copy):
                    progress.update(destination.nbytes)
                    parts_left[id(weight)] -= 1
                    if on_filled and not parts_left[id(weight)]:
                        on_filled(weight, None if adapter else storage.take_scales(weight))
    return hashlib.sha256(b"".join(samples[name] for name in sorted(samples))).hexdigest()


def _plan_shard(
    path: Path, placement: Placement, locate: Locate, storage: StoredWeights
) -> Iterator[Piece]:
    with safe_open(path, framework="pt") as shard:
        for name in shard.offset_keys():
            if storage.is_auxiliary(name):
                continue
            if not (places := placement.claim(storage.weight_name(name))):
                continue
            views = [view for _, view in places]
            shape = storage.weight_shape(name, shard.get_slice(name).get_shape())
            expected = [sum(len(view) for view in views), *views[0].shape[1:]]
            if shape != expected:
                raise ModelLoadError(
                    f"its weight {name} has shape {shape}, and its config implies {expected}"
                )
            rows_per_piece, row = max(1, _COPY_ELEMENTS // views[0][0].numel()), 0
            for whole, view in places:
                for rows in view.split(rows_per_piece):
                    yield Piece(name, shape, slice(row, row + len(rows)), locate(whole, rows))
                    row += len(rows)


def _shapes(files: Sequence[Path], family: Family) -> dict[str, list[int]]:
    shapes: dict[str, list[int]] = {}
    for path in files:
        with safe_open(path, framework="pt") as shard:
            shapes |= {
                family.renamed(n): shard.get_slice(n).get_shape() for n in shard.offset_keys()
            }
    return shapes


def _copy_some(
    path: Path, pieces: deque[Piece], num_names: int, copy: Callable[[Piece, torch.Tensor], None]
) -> list[Part]:
    """Copy a few pieces, then unmap the shard, or it would stay resident beside its copy."""
    elements, copied = 0, []
    # Opening parses the whole header, which is slow if it lists thousands of experts.
    most = max(_COPY_ELEMENTS, _ELEMENTS_FOR_A_NAME * num_names)
    with safe_open(path, framework="pt") as shard:
        while pieces and elements < most:
            piece = pieces.popleft()
            stored = shard.get_slice(piece.name)[piece.rows]  # a view: nothing has been read yet
            copy(piece, stored)
            elements += stored.numel()
            copied += piece.parts
    return copied


def falsely_tied(
    module: PreTrainedModel, family: Family, files: Sequence[Path], storage: StoredWeights
) -> list[str]:
    """Return the names that share a weight with another, but are stored with other values.

    A fine-tune that trained the head by itself often keeps its base's `tie_word_embeddings`.
    """
    if not (groups := tied_groups(module)):
        return []
    with ExitStack() as stack:
        shards = [stack.enter_context(safe_open(path, framework="pt")) for path in files]
        stored = {
            family.renamed(storage.weight_name(name)): (shard, name)
            for shard in shards
            for name in shard.offset_keys()
        }

        def differing(group: list[str]) -> Iterator[str]:
            names = [name for name in group if name in stored]
            for name in names[1:]:
                first, own = (s.get_tensor(n) for s, n in (stored[names[0]], stored[name]))
                if first.dtype != own.dtype or not torch.equal(first, own):
                    yield name

        return [name for group in groups for name in differing(group)]


def untie(module: PreTrainedModel, name: str) -> None:
    """Give one of a weight's names memory of its own."""
    path, _, leaf = name.rpartition(".")
    own = torch.nn.Parameter(torch.zeros_like(module.get_parameter(name)), requires_grad=False)
    setattr(module.get_submodule(path), leaf, own)
