"""A matrix as it lies in memory, in 4, 8 or more bits, and the plain way to expand it."""

from functools import cache
from typing import NamedTuple

import torch

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class Packed(NamedTuple):
    """[outputs, inputs], or a stack of them. A weight is its value times each of its scales.

    Attributes:
        values: With `group_scales`, uint8 that holds two, the first in the low nibble.
        scales: Float32 [..., outputs, 1]; None if the values are the weights.
        group_scales: [..., outputs, groups], for values of 4 bits. NVFP4's values are E2M1 floats,
            and these are E4M3 floats, held as uint8 since sm80 and MPS lack that type. INT4's
            values are integers plus 8, and these are ordinary floats.
    """

    values: torch.Tensor
    scales: torch.Tensor | None = None
    group_scales: torch.Tensor | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the weights that it stands for."""
        *others, last = self.values.shape
        return *others, last if self.group_scales is None else 2 * last

    @property
    def nbytes(self) -> int:
        """The memory that it takes."""
        return sum(each.nbytes for each in self if each is not None)

    def at(self, *index: int | slice | torch.Tensor) -> "Packed":
        """Return some experts, or some rows."""
        return Packed(*(each if each is None else each[index] for each in self))  # type: ignore[arg-type]

    def columns(self, span: slice) -> "Packed":
        """Return a view of some whole groups of a matrix in 4 bits."""
        assert self.group_scales is not None
        start, stop, _ = span.indices(self.shape[-1])
        size = self.shape[-1] // self.group_scales.shape[-1]
        groups = self.group_scales[..., start // size : stop // size]
        return Packed(self.values[..., start // 2 : stop // 2], self.scales, groups)

    def expanded(self, dtype: torch.dtype) -> torch.Tensor:
        """Return the weights that it stands for."""
        values, scales, groups = self
        if scales is None:
            return values.to(dtype)
        if groups is None:
            return values.to(dtype).mul_(scales)
        e2m1_pairs, int4_pairs, e4m3 = _tables(values.device)
        is_float = groups.dtype == torch.uint8
        steps = (_look_up(e4m3, groups) if is_float else groups) * scales
        numbers = _look_up(e2m1_pairs if is_float else int4_pairs, values).view(torch.float32)
        return numbers.view(*steps.shape, -1).mul_(steps[..., None]).flatten(-2).to(dtype)


def _look_up(table: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
    return table.index_select(0, codes.int().flatten()).view(codes.shape)


@cache
def _tables(device: torch.device) -> tuple[torch.Tensor, ...]:
    """What each byte stands for. Two floats are looked up as one int64, which is faster."""
    codes = torch.arange(256)
    nibbles = torch.stack([codes & 15, codes >> 4], 1)
    e2m1 = torch.tensor([*_E2M1, *(-each for each in _E2M1)], dtype=torch.float32)
    pairs = (each.view(torch.int64)[:, 0] for each in (e2m1[nibbles], (nibbles - 8).float()))
    e4m3 = codes.byte().view(torch.float8_e4m3fn).float()
    return tuple(table.to(device) for table in (*pairs, e4m3))
