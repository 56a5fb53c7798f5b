"""A grouped product for experts that never waits for the host, and reads 8-bit weights as they are.

It gathers its inputs as it reads them, and gates or weighs its outputs before it writes them.
Transformers calls it by the name `IMPLEMENTATION`.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from transformers.integrations.moe import ExpertsInterface

from dfastllm.engine.kernels import cards
from dfastllm.engine.kernels.layer_parts import activation_of
from dfastllm.engine.kernels.triton_layers import activated
from dfastllm.engine.weights.formats import stored_weight

IMPLEMENTATION = "dfastllm_triton"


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
        """Group [tokens, experts for each token]."""
        experts, pairs = chosen.flatten().sort()
        numbers = torch.arange(num_experts + 1, device=chosen.device)
        return cls(pairs, torch.searchsorted(experts, numbers, out_int32=True))


def grouped_product(
    inputs: torch.Tensor,
    weights: torch.Tensor,
    scales: torch.Tensor | None,
    routing: Routing,
    *,
    activation: str | None = None,
    shares: torch.Tensor | None = None,
) -> torch.Tensor:
    """Multiply each pair's input by its expert's weights, and return [pairs, outputs].

    Args:
        inputs: [tokens or pairs, depth].
        weights: [experts, outputs, depth].
        scales: [experts, outputs, 1], for weights of 8 bits.
        routing: Which pairs each expert takes.
        activation: If given, the first half of the outputs are gates, and the result is half as
            wide: the activated gates times the second half.
        shares: A factor for each pair.
    """
    card = cards.capability_for_products(inputs, weights)
    (num_experts, width, depth), num_pairs = weights.shape, len(routing.pairs)
    tile = _tile_for(num_pairs / num_experts, card)
    output = inputs.new_empty(num_pairs, width // 2 if activation else width)
    # Only the device knows how many tiles there are. Each expert can leave one of them part full.
    most_tiles = num_pairs // tile.tile_rows + min(num_experts, num_pairs)
    grouped_product_kernel[(most_tiles * triton.cdiv(width, tile.tile_columns),)](
        *(inputs.contiguous(), weights.contiguous(), scales, output, *routing),
        shares if shares is None else shares.contiguous(),
        activation=activation,
        repeats=num_pairs // len(inputs),
        num_experts=num_experts,
        width=width,
        depth=depth,
        tile_depth=64,
        **tile._asdict(),
    )
    return output


def _tile_for(pairs_for_an_expert: float, card: tuple[int, int]) -> _Tile:
    if pairs_for_an_expert > _MEDIUM.tile_rows and card[0] in (9, 10):
        return _LARGE
    tile = _MEDIUM if pairs_for_an_expert > _SMALL.tile_rows else _SMALL
    return tile if card >= (8, 0) else tile._replace(num_stages=1)


def _run_experts(
    experts: Any, hidden: torch.Tensor, chosen: torch.Tensor, shares: torch.Tensor
) -> torch.Tensor:
    """[tokens, width], and two of [tokens, experts for each token] -> [tokens, width]."""
    routing, activation = Routing.of(chosen, experts.num_experts), activation_of(experts.config)
    gate_up, down = (stored_weight(experts, name) for name in ("gate_up_proj", "down_proj"))
    neurons = grouped_product(hidden, *gate_up, routing, activation=activation)
    outputs = grouped_product(neurons, *down, routing, shares=shares)
    # Atomic adds in the kernel would save this pass, but their order changes from run to run.
    return outputs.view(*chosen.shape, -1).sum(1)


ExpertsInterface.register(IMPLEMENTATION, _run_experts)


@triton.jit
def grouped_product_kernel(
    inputs: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    output: tl.tensor,
    pairs: tl.tensor,
    starts: tl.tensor,
    shares: tl.tensor,
    activation: tl.constexpr,
    repeats: tl.constexpr,  # pairs for each row of `inputs`
    num_experts: tl.constexpr,
    width: tl.constexpr,
    depth: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
    tile_depth: tl.constexpr,
) -> None:
    """Multiply a tile of one expert's pairs by a tile of its weights."""
    num_strips: tl.constexpr = (width + tile_columns - 1) // tile_columns
    tile, strip = tl.program_id(0) // num_strips, tl.program_id(0) % num_strips
    numbers = tl.arange(0, triton.next_power_of_2(num_experts))
    is_expert = numbers < num_experts
    sizes = tl.load(starts + numbers + 1, mask=is_expert, other=0)
    sizes -= tl.load(starts + numbers, mask=is_expert, other=0)
    num_tiles = (sizes + tile_rows - 1) // tile_rows
    is_before = tl.cumsum(num_tiles, 0) <= tile
    expert = tl.sum(is_before.to(tl.int32), 0)
    if expert >= num_experts:
        return

    own_tile = tile - tl.sum(tl.where(is_before, num_tiles, 0), 0)
    rows = tl.load(starts + expert) + own_tile * tile_rows + tl.arange(0, tile_rows)
    is_row = rows < tl.load(starts + expert + 1)
    own_pairs = tl.load(pairs + rows, mask=is_row, other=0).to(tl.int64)
    columns = strip * tile_columns + tl.arange(0, tile_columns)
    is_column = columns < width
    if activation is not None:  # each gate lies beside what it multiplies, in the same thread
        columns = columns // 2 + columns % 2 * (width // 2)
    # Offsets have 64 bits: a stack of experts can have more than 2**31 numbers.
    weight_rows = expert.to(tl.int64) * width + columns
    input_cells = inputs + (own_pairs // repeats)[:, None] * depth
    weight_cells = weights + weight_rows[None, :] * depth

    total = tl.zeros([tile_rows, tile_columns], tl.float32)
    for start in range(0, depth, tile_depth):
        steps = start + tl.arange(0, tile_depth)
        is_input = is_row[:, None] & (steps < depth)[None, :]
        is_weight = (steps < depth)[:, None] & is_column[None, :]
        left = tl.load(input_cells + steps[None, :], mask=is_input, other=0.0)
        right = tl.load(weight_cells + steps[:, None], mask=is_weight, other=0.0)
        total = tl.dot(left, right.to(left.dtype), total)
    if scales is not None:
        total *= tl.load(scales + weight_rows, mask=is_column, other=0.0).to(tl.float32)[None, :]
    if activation is not None:
        gate, up = tl.split(tl.reshape(total, [tile_rows, tile_columns // 2, 2]))
        total = activated(gate, activation) * up
    if shares is not None:
        total *= tl.load(shares + own_pairs, mask=is_row, other=0.0).to(tl.float32)[:, None]
    output_width: tl.constexpr = width if activation is None else width // 2
    outputs = strip * total.shape[1] + tl.arange(0, total.shape[1])
    cells = output + own_pairs[:, None] * output_width + outputs[None, :]
    is_cell = is_row[:, None] & (outputs < output_width)[None, :]
    tl.store(cells, total.to(output.dtype.element_ty), mask=is_cell)
