"""Attention with a call for each sequence: the plain backend, and one that needs no cache."""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from dfastllm.engine.kernels.metadata import AttentionMetadata
from dfastllm.engine.transfer import upload

# Torch prefers cuDNN on some GPUs, and cuDNN makes and keeps a plan for every shape that it sees.
without_cudnn = sdpa_kernel(
    [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
)


class PlainAttention:
    """See `AttentionBackend`. It runs on any device and in any dtype."""

    def __init__(self, metadata: AttentionMetadata, device: torch.device) -> None:
        self._lengths = metadata.queries.lengths.tolist()
        self._slots = upload(metadata.key_slots, device).split(metadata.key_lengths.tolist())
        self._positions = upload(metadata.positions, device)[:, None].split(self._lengths)
        self._key_ends = upload(metadata.key_ends, device)[:, None].split(self._lengths)

    @without_cudnn
    def __call__(
        self, query: torch.Tensor, cache: torch.Tensor, scale: float | None, window: int | None
    ) -> torch.Tensor:
        """See `AttentionBackend`."""
        outputs = []
        columns = query.split(self._lengths), self._slots, self._positions, self._key_ends
        for own, slots, positions, key_ends in zip(*columns, strict=True):
            key_positions = torch.arange(len(slots), device=query.device)
            is_seen = key_positions < key_ends
            if window is not None:
                is_seen &= (key_positions - positions).abs() < window
            keys, values = cache.index_select(0, slots).permute(1, 2, 0, 3)[:, None]
            output = scaled_dot_product_attention(
                own.transpose(0, 1)[None], keys, values, is_seen, scale=scale, enable_gqa=True
            )
            outputs.append(output[0].transpose(0, 1))
        return torch.cat(outputs)


class UncachedAttention:
    """Each sequence sees just what it feeds. It takes a call for each, so it is for a CPU."""

    def __init__(self, metadata: AttentionMetadata) -> None:
        self._lengths: list[int] = metadata.queries.lengths.tolist()
        self._bands: dict[int, torch.Tensor] = {}

    def __call__(self, qkv: list[torch.Tensor], scale: float, window: int | None) -> torch.Tensor:
        """Attend: three of [tokens, heads, dim] -> like the first."""
        sequences = (each.transpose(0, 1)[None].split(self._lengths, 2) for each in qkv)
        outputs = [
            scaled_dot_product_attention(
                query, key, value, self._mask(key.shape[2], window), scale=scale, enable_gqa=True
            ).transpose(1, 2)
            for query, key, value in zip(*sequences, strict=True)
        ]
        return torch.cat(outputs, 1)[0]

    def _mask(self, length: int, window: int | None) -> torch.Tensor | None:
        if window is None or length <= window:
            return None
        if window not in self._bands:
            square = torch.ones(max(self._lengths), max(self._lengths), dtype=torch.bool)
            self._bands[window] = square.triu_(1 - window).tril_(window - 1)
        return self._bands[window][:length, :length]
