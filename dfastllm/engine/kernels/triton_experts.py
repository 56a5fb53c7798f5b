"""A product for experts or a dense layer that never waits for the host, and unpacks as it reads.

It gathers its inputs as it reads them, and gates or weighs its outputs before it writes them.
Transformers calls it by the name `IMPLEMENTATION`.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from transformers.integrations.moe import ExpertsInterface

from dfastllm.engine.kernels.fused_layers import activation_of
from dfastllm.engine.kernels.packed import Packed
from dfastllm.engine.kernels.triton_layers import activated
from dfastllm.engine.models.hardware import capability_for_products
from dfastllm.engine.weights.formats import STACKS, stored_weight

IMPLEMENTATION = "dfastllm_triton"
_ROUTING_BLOCK = 2048


class _Tile(NamedTuple):
    tile_rows: int
    tile_columns: int
    num_warps: int
    num_stages: int


# The largest takes 192 KB of shared memory, which only sm90 and sm100 have.
_SMALL, _MEDIUM, _LARGE = _Tile(16, 64, 4, 3), _Tile(64, 128, 4, 3), _Tile(128, 256, 8, 4)


class Routing(NamedTuple):
    """The pairs of a token and one of its experts, grouped by expert.

    Attributes:
        pairs: Their numbers, `token * experts for each token + rank`.
        starts: [experts + 1]. Where each expert's pairs start.
    """

    pairs: torch.Tensor
    starts: torch.Tensor

    @classmethod
    def of(cls, chosen: torch.Tensor, num_experts: int) -> "Routing":
        """Group [tokens, experts for each token] in one launch, where a sort would take several."""
        pairs, starts = (
            chosen.new_empty(size, dtype=torch.int32) for size in (chosen.numel(), num_experts + 1)
        )
        route_kernel[(len(starts),)](
            *(chosen.contiguous(), pairs, starts, len(pairs)),
            block=_ROUTING_BLOCK,
            num_warps=8,
            enable_fp_fusion=True,
        )
        return cls(pairs, starts)


def grouped_product(
    inputs: torch.Tensor,
    weights: Packed,
    routing: Routing | None = None,
    *,
    activation: str | None = None,
    shares: torch.Tensor | None = None,
) -> torch.Tensor:
    """Multiply each pair's input by its expert's weights, and return [pairs, outputs].

    Args:
        inputs: [tokens or pairs, depth].
        weights: [experts, outputs, depth]; or [outputs, depth], which multiply every input.
        routing: Which pairs each expert takes, if there are experts.
        activation: If given, the first half of the outputs are gates, and the result is half as
            wide: the activated gates times the second half.
        shares: A factor for each pair.
    """
    card, groups = capability_for_products(inputs, weights.values), weights.group_scales
    *_, num_experts, width, depth = 1, *weights.shape
    num_pairs = len(routing.pairs if routing else inputs)
    tile = _tile_for(num_pairs / num_experts, card)
    output = inputs.new_empty(num_pairs, width // 2 if activation else width)
    # Only the device knows how many tiles there are. Each expert can leave one of them part full.
    most_tiles = num_pairs // tile.tile_rows + min(num_experts, num_pairs)
    grouped_product_kernel[(most_tiles * triton.cdiv(width, tile.tile_columns),)](
        *(each if each is None else each.contiguous() for each in (inputs, *weights, shares)),
        *(output, *(routing or (None, None)), num_pairs, width),
        activation=activation,
        repeats=num_pairs // len(inputs),
        num_experts=num_experts,
        depth=depth,
        group_size=None if groups is None else depth // groups.shape[-1],
        tile_depth=64,
        enable_fp_fusion=True,
        **tile._asdict(),
    )
    return output


def _tile_for(pairs_for_an_expert: float, card: tuple[int, int]) -> _Tile:
    if pairs_for_an_expert > _MEDIUM.tile_rows and card[0] in (9, 10):
        return _LARGE
    return _MEDIUM if pairs_for_an_expert > _SMALL.tile_rows else _SMALL


def _run_experts(
    experts: Any, hidden: torch.Tensor, chosen: torch.Tensor, shares: torch.Tensor
) -> torch.Tensor:
    """[tokens, width], and two of [tokens, experts for each token] -> [tokens, width]."""
    routing, activation = Routing.of(chosen, experts.num_experts), activation_of(experts.config)
    gate_up, down = (stored_weight(experts, name) for name in STACKS)
    neurons = grouped_product(hidden, gate_up, routing, activation=activation)
    # Shares of one type, so that no second form of the kernel is compiled in mid-traffic.
    outputs = grouped_product(neurons, down, routing, shares=shares.float())
    # Atomic adds in the kernel would save this pass, but their order changes from run to run.
    return outputs.view(*chosen.shape, -1).sum(1)


ExpertsInterface.register(IMPLEMENTATION, _run_experts)


@triton.jit(do_not_specialize=["num_pairs"])
def route_kernel(
    chosen: tl.tensor, pairs: tl.tensor, starts: tl.tensor, num_pairs: int, block: tl.constexpr
) -> None:
    """List one expert's pairs behind those of the lower experts. The last program has none."""
    expert, nobody = tl.program_id(0), tl.num_programs(0)
    lower = tl.zeros([block], tl.int32)
    for first in range(0, num_pairs, block):
        numbers = first + tl.arange(0, block)
        lower += (tl.load(chosen + numbers, numbers < num_pairs, nobody) < expert).to(tl.int32)
    end = tl.sum(lower, 0)
    tl.store(starts + expert, end)
    for first in range(0, num_pairs, block):
        numbers = first + tl.arange(0, block)
        is_own = tl.load(chosen + numbers, numbers < num_pairs, nobody) == expert
        tl.store(pairs + (end - 1 + tl.cumsum(is_own.to(tl.int32), 0)), numbers, mask=is_own)
        end += tl.sum(is_own.to(tl.int32), 0)


@triton.jit(do_not_specialize=["num_pairs"])
def grouped_product_kernel(
    inputs: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    group_scales: tl.tensor,
    shares: tl.tensor,
    output: tl.tensor,
    pairs: tl.tensor,
    starts: tl.tensor,
    num_pairs: int,
    width: int,  # no constant, so that joined layers run the very code that was tried
    activation: tl.constexpr,
    repeats: tl.constexpr,  # pairs for each row of `inputs`
    num_experts: tl.constexpr,
    depth: tl.constexpr,
    group_size: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
    tile_depth: tl.constexpr,
) -> None:
    """Multiply a tile of one expert's pairs by a tile of its weights."""
    num_strips = tl.cdiv(width, tile_columns)
    tile, strip = tl.program_id(0) // num_strips, tl.program_id(0) % num_strips
    if starts is None:
        expert, first, end = tl.zeros([], tl.int32), tile * tile_rows, num_pairs
    else:
        expert, first, end = _rows_of(tile, starts, num_experts, tile_rows)
    if first >= end:
        return

    rows = first + tl.arange(0, tile_rows)
    is_row = rows < end
    own_pairs = (rows if pairs is None else tl.load(pairs + rows, is_row, 0)).to(tl.int64)
    columns = strip * tile_columns + tl.arange(0, tile_columns)
    is_column = columns < width
    if activation is not None:  # each gate lies beside what it multiplies, in the same thread
        columns = columns // 2 + columns % 2 * (width // 2)
    # Offsets have 64 bits: a stack of experts can have more than 2**31 numbers.
    weight_rows = expert.to(tl.int64) * width + columns
    input_cells = inputs + (own_pairs // repeats)[:, None] * depth

    total = tl.zeros([tile_rows, tile_columns], tl.float32)
    for start in range(0, depth, tile_depth):
        steps = start + tl.arange(0, tile_depth)
        is_input = is_row[:, None] & (steps < depth)[None, :]
        left = tl.load(input_cells + steps[None, :], mask=is_input, other=0.0)
        if group_scales is None:
            right = _read(weights, weight_rows, is_column, depth, start, tile_depth)
        else:
            right = _unpacked(
                weights, group_scales, weight_rows, is_column, depth, start, tile_depth, group_size
            )
        if right.dtype.is_fp8():  # for sm89, Triton 3.6 cannot compile the direct cast to bfloat16
            right = right.to(tl.float32)
        total = tl.dot(left, tl.trans(right.to(left.dtype)), total)
    if scales is not None:
        total *= tl.load(scales + weight_rows, mask=is_column, other=0.0).to(tl.float32)[None, :]
    if activation is not None:
        gate, up = tl.split(tl.reshape(total, [tile_rows, tile_columns // 2, 2]))
        total = activated(gate, activation) * up
    if shares is not None:
        total *= tl.load(shares + own_pairs, mask=is_row, other=0.0).to(tl.float32)[:, None]
    output_width = width if activation is None else width // 2
    outputs = strip * total.shape[1] + tl.arange(0, total.shape[1])
    cells = output + own_pairs[:, None] * output_width + outputs[None, :]
    is_cell = is_row[:, None] & (outputs < output_width)[None, :]
    tl.store(cells, total.to(output.dtype.element_ty), mask=is_cell)


@triton.jit
def _rows_of(
    tile: tl.tensor, starts: tl.tensor, num_experts: tl.constexpr, tile_rows: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return a tile's expert, its first row, and the end of that expert's rows."""
    numbers = tl.arange(0, triton.next_power_of_2(num_experts))
    is_expert = numbers < num_experts
    sizes = tl.load(starts + numbers + 1, mask=is_expert, other=0)
    sizes -= tl.load(starts + numbers, mask=is_expert, other=0)
    num_tiles = (sizes + tile_rows - 1) // tile_rows
    # A tile that is not needed lies behind the last expert's rows.
    is_before = (tl.cumsum(num_tiles, 0) <= tile) & (numbers < num_experts - 1)
    expert = tl.sum(is_before.to(tl.int32), 0)
    own_tile = tile - tl.sum(tl.where(is_before, num_tiles, 0), 0)
    return expert, tl.load(starts + expert) + own_tile * tile_rows, tl.load(starts + expert + 1)


@triton.jit
def _read(
    matrix: tl.tensor,
    rows: tl.tensor,
    is_row: tl.tensor,
    width: tl.constexpr,
    start: tl.tensor,
    count: tl.constexpr,
) -> tl.tensor:
    """Return `count` columns of some rows, with zeros outside the matrix."""
    columns = start + tl.arange(0, count)
    is_cell = is_row[:, None] & (columns < width)[None, :]
    return tl.load(matrix + rows[:, None] * width + columns[None, :], mask=is_cell, other=0.0)


@triton.jit
def _unpacked(
    values: tl.tensor,
    group_scales: tl.tensor,
    rows: tl.tensor,
    is_row: tl.tensor,
    width: tl.constexpr,
    start: tl.tensor,
    count: tl.constexpr,
    group_size: tl.constexpr,
) -> tl.tensor:
    """Like `_read`, for values of 4 bits, which it multiplies by their groups' scales.

    For NVFP4 these products are exact in 16 bits, which they would not be with the row's scale.
    """
    codes = _read(values, rows, is_row, width // 2, start // 2, count // 2).to(tl.int32)
    nibbles = tl.interleave(codes & 15, codes >> 4)
    num_groups: tl.constexpr = (count + group_size - 1) // group_size
    steps = _read(group_scales, rows, is_row, width // group_size, start // group_size, num_groups)
    if group_scales.dtype.element_ty == tl.uint8:
        numbers = _small_floats(nibbles, 2, 1)
        steps = _small_floats(steps.to(tl.int32), 4, 3) * 2.0 ** (30 - 1 - 7)  # less both biases
    else:  # these are the bits of 2**23 + nibble, which spares a slow conversion
        numbers = (nibbles | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + 8)
    groups = tl.reshape(numbers, [rows.shape[0], num_groups, count // num_groups])
    return tl.reshape(groups * steps.to(tl.float32)[:, :, None], numbers.shape)


@triton.jit
def _small_floats(codes: tl.tensor, exponent: tl.constexpr, mantissa: tl.constexpr) -> tl.tensor:
    """Read floats of so many bits as float16, whose exponent's bias is 15, and widen them."""
    size: tl.constexpr = exponent + mantissa
    bits = (codes >> size << 15) | ((codes & ((1 << size) - 1)) << (10 - mantissa))
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
