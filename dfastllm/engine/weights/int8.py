"""Int8, with a scale for each row. A CPU multiplies in int8 too, with `kernels/int8.py`.

For that it runs a few sentences of its own, to see the size of each layer's input channels. Then it
reads the weights again, since they must be balanced against those sizes before they are rounded.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import nn

from dfastllm.engine.kernels.comparison import Work, check_close, row_errors
from dfastllm.engine.kernels.int8 import WIDTH_MULTIPLE, InputQuantizer, Int8Experts, Int8Linear
from dfastllm.engine.kernels.layer_ops import QuantizedRows, quantize_rows
from dfastllm.engine.models.geometry import BlockMask
from dfastllm.engine.models.model import Model
from dfastllm.engine.warmup.checks import (
    Found,
    NotApplicableError,
    SamplePass,
    SpoiltModelError,
    WarmUp,
    sample_metadata,
)
from dfastllm.engine.weights.formats import EightBit, QuantizedLinear
from dfastllm.errors import describe

_TEXTS = (
    "The committee met on Tuesday, 14 March, and agreed to delay the bridge's repair until 2031.",
    "i ordered two shirts last week and only one came... can u help? thanks!",
    "Question: Why do leaves turn red?\nAnswer: Their chlorophyll breaks down in autumn.",
    "def mean(values):\n    return sum(values) / len(values)  # raises if empty\n",
    '{"name": "Ada", "age": 36, "tags": ["math", "engines"], "active": true}',
    '"Don\'t go," she whispered, but the train had already left the station.',
    "Der Zug nach München fährt um 7:45 Uhr. El precio subió un 12 %. 今天天气很好。Спасибо!",
    "Solve 3x + 7 = 22. Subtract 7 from both sides, then divide by 3, so x = 5.",
)
_MASK_EVERY = 7
_TOLERANCE = 0.15  # through all the layers


class Int8(EightBit):
    """See `WeightFormat`."""

    name = "int8"

    def pack(self, matrix: torch.Tensor, scales: torch.Tensor | None) -> QuantizedRows:
        """See `EightBit`. Stored scales are another format's."""
        return quantize_rows(matrix, dtype=torch.int8)

    def use_products(self, model: Model, warm_up: WarmUp) -> Found:
        """See `WeightFormat`."""
        if model.device.type != "cpu" or model.num_ranks > 1 or warm_up.config.compile:
            raise NotApplicableError("they need a CPU, and no --compile or --tensor-parallel")
        run = partial(_text_pass(model).run, model)
        plain_seconds = warm_up.seconds(run)
        plain, inputs = _observe(model, run)
        try:
            model.read_matrices(partial(_replace, model.module, inputs))
            error = check_close(row_errors(run(), plain).median(), _TOLERANCE)
        except Exception as cause:
            raise SpoiltModelError(describe(cause)) from cause
        gain = warm_up.gain(run, plain_seconds)
        return Found(model, "oneDNN's, with a scale for each token", error, gain)


@dataclass
class _Input:
    """What some layers that take the same input have shown of it, by channel."""

    centre: torch.Tensor
    spread: torch.Tensor
    weight_squares: Any = 0

    @classmethod
    def of(cls, hidden: torch.Tensor) -> "_Input":
        rows = hidden.flatten(0, -2).float()
        # Not the mean, which the huge values of a few tokens, the attention sinks, would decide.
        centre = rows.median(dim=0).values
        return cls(centre, (rows - centre).square().mean(dim=0).sqrt())

    @cached_property
    def quantizer(self) -> InputQuantizer:
        return InputQuantizer(self.centre, self.spread, self.weight_squares.sqrt())


def _text_pass(model: Model) -> SamplePass:
    """Return a pass over ordinary texts, with the masks that the model will see."""
    sequences = [np.array(ids[: model.context_length]) for ids in _token_ids(model) if ids]
    if model.mask_id is not None:
        for ids in sequences:
            ids[_MASK_EVERY - 1 : -1 : _MASK_EVERY] = model.mask_id
    blocks = None if model.family.geometry.sees_whole_canvas else BlockMask(1)
    rows = np.arange(sum(map(len, sequences)))
    metadata = sample_metadata([(range(len(ids)), len(ids), blocks) for ids in sequences], rows)
    return SamplePass(np.concatenate(sequences) % model.vocab_size, rows, metadata, rows)


def _token_ids(model: Model) -> Iterator[list[int]]:
    for number, text in enumerate(_TEXTS):
        is_chat = number % 4 == 1 and model.tokenizer.has_chat_template
        prompt: Any = [{"role": "user", "content": text}] if is_chat else text
        ids, closing = model.tokenizer.encode_prompt(prompt)
        yield ids + closing


def _observe(model: Model, run: Work) -> tuple[torch.Tensor, dict[str, _Input]]:
    inputs: dict[str, _Input] = {}
    last: tuple[Any, Any] = None, None

    def note(path: str, layer: nn.Module, arguments: tuple[torch.Tensor, ...]) -> None:
        nonlocal last
        if not isinstance(layer, QuantizedLinear):  # experts, whose weights are noted later
            inputs[path] = _Input.of(arguments[0])
            return
        if arguments[0] is not last[0]:
            last = arguments[0], _Input.of(arguments[0])
        inputs[path] = last[1]
        inputs[path].weight_squares += layer.packed.expanded(torch.float32).square_().sum(dim=0)

    with ExitStack() as hooks:
        for path, layer in model.module.named_modules():
            if isinstance(layer, QuantizedLinear) or path.endswith(".experts"):
                hooks.enter_context(layer.register_forward_pre_hook(partial(note, path)))
        return run(), inputs


def _replace(
    module: nn.Module, inputs: dict[str, _Input], path: str, name: str, weight: torch.Tensor
) -> None:
    layer: Any = module.get_submodule(path)
    if weight.shape[-1] % WIDTH_MULTIPLE:
        raise ValueError(f"the width of {path} is no multiple of {WIDTH_MULTIPLE}")
    if weight.dim() == 2:
        module.set_submodule(path, Int8Linear(weight, layer.bias, inputs[path].quantizer))
        return
    if not isinstance(layer, Int8Experts):
        module.set_submodule(path, layer := Int8Experts(layer.act_fn))
    # The sample is too small to show what each expert's own neurons do.
    unknown = torch.zeros(weight.shape[-1]), torch.ones(weight.shape[-1])
    seen = (inputs[path].centre, inputs[path].spread) if name == "gate_up_proj" else unknown
    for expert in weight:
        quantizer = InputQuantizer(*seen, expert.float().norm(dim=0))
        getattr(layer, name).append(Int8Linear(expert, None, quantizer))
