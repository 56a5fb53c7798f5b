"""Compile each form of the attention kernel for a card, and print its shared memory."""

import json
import sys

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from dfastllm.engine.kernels.tiles import MAX_HEAD_DIM, tile_shapes
from dfastllm.engine.kernels.triton_attention import attention_kernel


def shared_bytes(card, shape):
    numbers = "*bf16" if card >= 80 else "*fp16"
    types = [numbers] * 3 + ["*i32"] * 4 + ["fp32"] + ["i32"] * 3 + ["constexpr"] * 4
    sizes = shape.dim, shape.rows, shape.keys, shape.dim
    source = ASTSource(
        attention_kernel,
        dict(zip(attention_kernel.arg_names, types, strict=True)),
        dict(zip(attention_kernel.arg_names[-4:], sizes, strict=True)),
        # As at a real launch, where aligned pointers let loads be pipelined through shared memory.
        {(number,): [["tt.divisibility", 16]] for number in range(7)},
    )
    options = {"num_warps": shape.num_warps, "num_stages": shape.num_stages}
    kernel = triton.compile(source, GPUTarget("cuda", card, 32), options)
    assert kernel.asm["cubin"]
    return kernel.metadata.shared


if __name__ == "__main__":
    card = int(sys.argv[1])
    dims = range(1, MAX_HEAD_DIM + 1)
    shapes = sorted({shape for dim in dims for shape in tile_shapes(dim, divmod(card, 10))})
    print(json.dumps({str(shape): shared_bytes(card, shape) for shape in shapes}))
