"""A loaded model: the stock model, split into its body and its head."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import torch
from torch.nn.functional import pad
from transformers import (
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.initialization import no_init_weights

from dfastllm.engine.kernels.attention import (
    IMPLEMENTATION,
    AttentionBackend,
    AttentionMetadata,
    PackedBatch,
    PlainAttention,
    UncachedAttention,
    current_batch,
)
from dfastllm.engine.kernels.linear import HeadProduct, plain_product
from dfastllm.engine.kernels.sampling import KeepTop, keep_top_by_sorting
from dfastllm.engine.kv.pool import KVPool, KVShape, Window, bytes_per_token, new_pool, reserve
from dfastllm.engine.models import diffusion_gemma
from dfastllm.engine.models.catalog import Family
from dfastllm.engine.models.hardware import tokens_that_fit, upload
from dfastllm.engine.models.tokenizer import Tokenizer
from dfastllm.engine.weights.formats import TakeMatrix, WeightFormat
from dfastllm.errors import ValidationError

if TYPE_CHECKING:
    from dfastllm.engine.decoding.denoiser import Noise

# What an encoder's head does before its product with the vocabulary.
_HEAD_TRANSFORMS: dict[str, Callable[[Any], Sequence[Any]]] = {
    "modernbert": lambda stock: [stock.head],
    "bert": lambda stock: [stock.cls.predictions.transform],
    "distilbert": lambda stock: [stock.vocab_transform, stock.activation, stock.vocab_layer_norm],
    **dict.fromkeys(
        ("roberta", "xlm-roberta"),
        lambda stock: [stock.lm_head.dense, torch.nn.functional.gelu, stock.lm_head.layer_norm],
    ),
}

# A token of the budget costs more the higher this is: with 4, 27% more in DiffusionGemma.
_MOST_SLOTS_FOR_A_WINDOW_SLOT = 4

# Token ids and positions [tokens], and the rows to return -> [rows, hidden].
Body: TypeAlias = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]

_FEWEST_TOKENS = 2  # torch compiles anew for a length of 1


def build_module(
    family: Family, config: PreTrainedConfig, device: torch.device, dtype: torch.dtype
) -> PreTrainedModel:
    """Build the stock model with our attention and uninitialised weights."""
    auto_class: Any = AutoModelForMaskedLM if family.encoder else AutoModelForCausalLM
    with device, no_init_weights():
        module: PreTrainedModel = auto_class.from_config(
            config, dtype=dtype, attn_implementation=IMPLEMENTATION
        )
        if family.self_conditions:
            diffusion_gemma.extend(module)
    if config.model_type == "distilbert":  # our attention finds its cache by this number
        for number, layer in enumerate(
            module.get_submodule("distilbert.transformer.layer").children()
        ):
            vars(layer.attention)["layer_idx"] = number
    module.tie_weights()
    module.eval().requires_grad_(False)
    return module


def stock_body(module: PreTrainedModel) -> Body:
    """Return the model without its head."""
    base = module.base_model

    def body(
        token_ids: torch.Tensor, positions: torch.Tensor, read_rows: torch.Tensor
    ) -> torch.Tensor:
        output = base(input_ids=token_ids[None], position_ids=positions[None])
        hidden: torch.Tensor = output.last_hidden_state[0, read_rows]
        return hidden

    return body


class CompiledBody:
    """`--compile`: a body through torch.compile, to which attention is one operation.

    One graph serves every length. After `freeze`, any that it cannot serve runs uncompiled.
    """

    def __init__(self, body: Body) -> None:
        def run(token_ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
            rows = torch.arange(token_ids.shape[0], device=token_ids.device)
            return body(token_ids, positions, rows)

        self._stance = "default"
        self._run: Callable[..., torch.Tensor] = torch.compile(run, fullgraph=True)

    def freeze(self) -> None:
        """End the warm-up."""
        self._stance = "eager_on_recompile"

    def __call__(
        self, token_ids: torch.Tensor, positions: torch.Tensor, read_rows: torch.Tensor
    ) -> torch.Tensor:
        """See `Body`."""
        padding = max(0, _FEWEST_TOKENS - len(token_ids))
        inputs = [pad(each, (0, padding)) for each in (token_ids, positions)]
        for each in inputs:
            torch._dynamo.maybe_mark_dynamic(each, 0)
        with torch.compiler.set_stance(self._stance):
            return self._run(*inputs)[read_rows]


def kv_shapes(config: PreTrainedConfig, num_ranks: int = 1) -> list[KVShape]:
    """Return what each layer of the cache holds for one token, on each rank."""
    layers = range(config.num_hidden_layers)
    is_mixed = getattr(config, "is_heterogeneous", False)
    return [
        _kv_shape(config.per_layer_config[n] if is_mixed else config, num_ranks) for n in layers
    ]


def _kv_shape(config: Any, num_ranks: int) -> KVShape:
    heads = config.num_attention_heads
    return KVShape(
        heads=max(1, (getattr(config, "num_key_value_heads", None) or heads) // num_ranks),
        head_dim=getattr(config, "head_dim", None) or config.hidden_size // heads,
    )


def sliding_window(config: PreTrainedConfig, family: Family, context_length: int) -> Window | None:
    """Return the window of some layers, if the context is long enough to leave much behind it."""
    kinds = getattr(config, "layer_types", None) or ()
    layers = frozenset(n for n, kind in enumerate(kinds) if kind == "sliding_attention")
    if family.geometry.sees_whole_canvas or not (layers and config.sliding_window):
        return None
    span = config.sliding_window + 2 * getattr(config, "block_size", 1)
    ratio = min(context_length // span, _MOST_SLOTS_FOR_A_WINDOW_SLOT)
    return Window(config.sliding_window, layers, ratio) if ratio > 1 else None


def num_positions(config: PreTrainedConfig) -> int:
    """Return the longest sequence that a config allows."""
    return int(config.max_position_embeddings) - _first_position(config)


def _first_position(config: PreTrainedConfig) -> int:
    return int(config.pad_token_id) + 1 if config.model_type.endswith("roberta") else 0


def mlp_width(config: PreTrainedConfig) -> int:
    """Return the neurons in a dense MLP."""
    width = getattr(config, "intermediate_size", None) or getattr(config, "hidden_dim", None)
    return int(width or 4 * config.hidden_size)


def experts_per_token(config: PreTrainedConfig) -> int:
    """Return how many experts a token goes to."""
    return int(getattr(config, "top_k_experts", None) or config.num_experts_per_tok)


@dataclass(frozen=True, kw_only=True)
class Model:
    """A checkpoint, ready to run.

    Attributes:
        name: The hub id or folder that was asked for.
        fingerprint: The same for the same checkpoint, wherever it lies and whatever the dtype.
        config_digest: Of its config.json, whose `rope_theta` and the like change answers too.
        family: Its family.
        module: The stock model.
        body: Runs its layers.
        attention: Computes their attention.
        skips_cache: Whether a pass whose keys are never read again leaves them out of the pool.
        head_product: Multiplies by the head.
        keep_top: Applies top-k and top-p.
        fuses_renoising: Whether one kernel takes the steps of uniform diffusion.
        tokenizer: Its tokenizer.
        context_length: Most positions in a sequence.
        sampling_defaults: The temperature and the filters that its generation config sets.
        mask_id: What stands at open positions; None if the family has no mask.
        noise: Its kind of noise, with the settings of its sampler.
        stop_ids: The tokens that end an answer.
        banned_ids: Tokens that are never generated.
        num_ranks: How many processes share its heads, MLPs and vocabulary. `module` is one's part.
        weight_format: How the layers' matrices are held; None if in `dtype`.
        read_matrices: Reads those again, as they were before they were packed.
    """

    name: str
    fingerprint: str
    config_digest: str
    family: Family
    module: PreTrainedModel
    body: Body
    attention: type[AttentionBackend] = PlainAttention
    skips_cache: bool = False
    head_product: HeadProduct = plain_product
    keep_top: KeepTop = keep_top_by_sorting
    fuses_renoising: bool = False
    tokenizer: Tokenizer
    context_length: int
    sampling_defaults: Mapping[str, Any]
    mask_id: int | None
    noise: "Noise"
    stop_ids: frozenset[int]
    banned_ids: frozenset[int]
    num_ranks: int = 1
    weight_format: WeightFormat | None = None
    read_matrices: Callable[[TakeMatrix], None]

    @cached_property
    def device(self) -> torch.device:
        """Where the weights are."""
        return self.module.device

    @cached_property
    def is_cuda(self) -> bool:
        """Whether that is a CUDA GPU."""
        return self.device.type == "cuda"

    @cached_property
    def dtype(self) -> torch.dtype:
        """The type that it computes in."""
        return self.module.dtype

    @cached_property
    def dtype_name(self) -> str:
        """That type, as `--dtype` spells it."""
        return str(self.dtype).removeprefix("torch.")

    @cached_property
    def vocab_size(self) -> int:
        """Logits in a row, which may outnumber the tokenizer's tokens."""
        return int(self.module.config.vocab_size)

    @cached_property
    def soft_cap(self) -> float | None:
        """The bound that its logits are squashed into, if there is one."""
        return getattr(self.module.config, "final_logit_softcapping", None)

    @cached_property
    def longer_context_advice(self) -> str:
        """Ends the advice to shorten a prompt, if the config allows a longer context."""
        is_limited = self.context_length < num_positions(self.module.config)
        return ", or raise --max-model-len" if is_limited else ""

    @cached_property
    def block_length(self) -> int | None:
        """The block length that it was trained with, or that its makers decode with."""
        # Elsewhere `block_size` can mean anything, such as the context length.
        has_blocks = self.family.geometry.has_trained_blocks
        trained = getattr(self.module.config, "block_size", None) if has_blocks else None
        return trained or self.family.defaults.block_length

    @cached_property
    def needs_block_length(self) -> bool:
        """Whether it was trained on blocks of a length that only a request can tell."""
        return self.block_length is None and not self.family.geometry.sees_whole_canvas

    def check_block_length(self, asked: int | None) -> None:
        """Refuse to guess that length, since another one gives wrong answers and no error."""
        if self.needs_block_length and asked is None:
            raise ValidationError(
                f"this {self.family.name} checkpoint does not record the block length that it was "
                "trained with: give block_length, or add block_size to its config.json",
                field="block_length",
            )

    @cached_property
    def is_stop(self) -> np.ndarray:
        """Whether each token is one of `stop_ids`, as bool [vocab]."""
        return np.isin(np.arange(self.vocab_size), list(self.stop_ids))

    @cached_property
    def thought_ids(self) -> tuple[int, int] | None:
        """The tokens that begin and end a thought, if it has both."""
        first, last = map(
            self.tokenizer.find, (self.family.thought.open, self.family.thought.close)
        )
        return None if first is None or last is None else (first, last)

    @cached_property
    def label_ending(self) -> list[int]:
        """The tokens of the family's `label_ending`, if it has them all."""
        found = [t for t in map(self.tokenizer.find, self.family.label_ending) if t is not None]
        return found if len(found) == len(self.family.label_ending) else []

    @cached_property
    def num_heads(self) -> int:
        """The query heads that are computed here."""
        return int(self.module.config.num_attention_heads) // self.num_ranks

    @cached_property
    def kv_shapes(self) -> list[KVShape]:
        """What each layer of the cache holds here for one token."""
        return kv_shapes(self.module.config, self.num_ranks)

    @cached_property
    def window(self) -> Window | None:
        """The sliding window, if some layers free the slots behind it."""
        return sliding_window(self.module.config, self.family, self.context_length)

    @cached_property
    def signal_size(self) -> int:
        """The numbers that a slot holds for self-conditioning; 0 if the model has none."""
        return int(self.module.config.hidden_size) if self.family.self_conditions else 0

    @cached_property
    def slot_bytes(self) -> int:
        """What one token of the budget takes in the pool."""
        signal_bytes = self.signal_size * self.dtype.itemsize
        return bytes_per_token(self.kv_shapes, self.dtype, self.window) + signal_bytes

    def slots_that_fit(self) -> int:
        """Return how large a pool the free memory allows."""
        return tokens_that_fit(self.slot_bytes, self.device)

    def new_pool(self, num_slots: int) -> KVPool:
        """Reserve memory for keys and values; and last, for any self-conditioning signals."""
        pool = new_pool(self.kv_shapes, num_slots, self.dtype, self.device, self.window)
        if self.signal_size:
            pool.append(reserve((num_slots, self.signal_size), self.dtype, self.device))
        return pool

    def hidden_states(
        self,
        token_ids: np.ndarray,
        slots: np.ndarray,
        metadata: AttentionMetadata,
        read_rows: np.ndarray,
        pool: KVPool,
    ) -> torch.Tensor:
        """Run the body on one packed row, and return some of its rows: [rows, hidden]."""
        # One row at least: not every kernel takes an empty tensor.
        rows = read_rows if (num_read := len(read_rows)) else np.zeros(1, np.int64)
        columns = [token_ids, self.position_ids(metadata), rows, slots, metadata.own_roles]
        table = upload(np.concatenate(columns, dtype=np.int64), self.device)
        *inputs, own_slots, roles = table.split([len(column) for column in columns])
        uncached = (
            UncachedAttention(metadata) if self.skips_cache and metadata.is_transient else None
        )
        batch = PackedBatch(pool, own_slots, self.attention(metadata, self.device), roles, uncached)
        if windowed := metadata.windowed:
            own_slots = upload(windowed.slots.astype(np.int64), self.device)
            backend = self.attention(windowed.metadata, self.device)
            batch = batch._replace(windowed=batch._replace(slots=own_slots, backend=backend))
        return self.run_body(*inputs, batch=batch)[:num_read]

    def run_body(self, *inputs: torch.Tensor, batch: PackedBatch) -> torch.Tensor:
        """Call `body`, whose layers attend through `batch`."""
        reset = current_batch.set(batch)
        try:
            return self.body(*inputs)
        finally:
            current_batch.reset(reset)

    def logits(self, hidden: torch.Tensor, token_ids: np.ndarray | None = None) -> torch.Tensor:
        """Run the head: [rows, hidden] -> float32 [rows, vocab], or [rows, `token_ids`]."""
        return self.capped(self.uncapped_logits(hidden, token_ids))

    def uncapped_logits(
        self, hidden: torch.Tensor, token_ids: np.ndarray | None = None
    ) -> torch.Tensor:
        """Run the head, but for any soft cap."""
        config, head = self.module.config, self.module.get_output_embeddings()
        if transforms := _HEAD_TRANSFORMS.get(config.model_type):
            for transform in transforms(self.module):
                hidden = transform(hidden)
        wanted = slice(None) if token_ids is None else upload(token_ids, self.device)
        logits = self.head_product(hidden, head.weight[wanted])
        if head.bias is not None:
            logits += head.bias[wanted]
        return logits

    def capped(self, logits: torch.Tensor) -> torch.Tensor:
        """Apply any soft cap, in place."""
        return logits.div_(cap).tanh_().mul_(cap) if (cap := self.soft_cap) else logits

    def embeddings(self, token_ids: np.ndarray) -> torch.Tensor:
        """Look up some tokens' input embeddings: [tokens, hidden]."""
        rows: torch.Tensor = self.module.get_input_embeddings()(upload(token_ids, self.device))
        return rows

    def expected_embedding(self, probs: torch.Tensor) -> torch.Tensor:
        """Return what DiffusionGemma's next step is conditioned on: [rows, hidden]."""
        return diffusion_gemma.expected_embedding(self.module, probs)

    def check_ranks(self) -> None:
        """Raise if a process that held another part of the model is gone."""

    def on_rank_lost(self, callback: Callable[[str], object]) -> None:
        """If that ever happens, have some thread call back with the reason."""

    def close(self) -> None:
        """End any processes that hold other parts of the model."""

    def position_ids(self, metadata: AttentionMetadata) -> np.ndarray:
        """Return the positions of a pass, as the model counts them."""
        positions = (
            metadata.positions if metadata.true_positions is None else metadata.true_positions
        )
        ids: np.ndarray = positions + _first_position(self.module.config)
        return ids
