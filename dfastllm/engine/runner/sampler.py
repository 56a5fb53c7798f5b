"""The vocabulary head: from hidden states to tokens, for all of a pass's rows at once."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from dfastllm.engine.kernels.sampling import KeepTop, draw, gumbel_noise
from dfastllm.engine.models.hardware import upload
from dfastllm.engine.models.model import Model
from dfastllm.engine.ragged import ranges
from dfastllm.engine.runner.forward_batch import (
    BY_ENTROPY,
    BY_MARGIN,
    Candidates,
    Penalties,
    Renoising,
    Sampled,
    SamplingBatch,
)

# A tile is a fixed number of kernel launches, so an accelerator gets larger ones. Sorted for top-p,
# a tile takes ten times its logits, which must fit the GPU's reserve.
_CPU_TILE_LOGITS, _ACCELERATOR_TILE_LOGITS = 2**24, 2**25
# The kernel makes no copies, so its tiles can be larger. With only 128 rows, both products would
# spend most of their time reading the head. A split model copies its logits to gather them.
_FUSED_TILES = 4
_STOP, _BANNED = 1, 2

# For each tile, some slots and the signals for their next step.
_NewSignals = list[tuple[torch.Tensor, torch.Tensor]]


class Sampler:
    """Runs the head in tiles of bounded size. It never waits for the device."""

    def __init__(
        self, model: Model, tile_logits: int | None = None, signals: torch.Tensor | None = None
    ) -> None:
        is_cpu = model.device.type == "cpu"
        tile_logits = tile_logits or (_CPU_TILE_LOGITS if is_cpu else _ACCELERATOR_TILE_LOGITS)
        self._model, self._signals = model, signals
        self._tile_rows = max(1, tile_logits // model.vocab_size)
        self._banned = torch.tensor(sorted(model.banned_ids), dtype=torch.long, device=model.device)
        self._stops = np.array(sorted(model.stop_ids), np.int64)
        self._fused_tile_rows = self._tile_rows
        if model.fuses_renoising:
            self._fused_tile_rows *= _FUSED_TILES if model.num_ranks == 1 else 1
            self._bans = upload(model.is_stop.astype(np.int8) * _STOP, model.device)
            self._bans.index_fill_(0, self._banned, _BANNED)

    def launch(self, hidden: torch.Tensor, batch: SamplingBatch) -> Callable[[], Sampled]:
        """See `Head`. It makes a table with a line for each row, and one for each candidate."""
        num_top = min(int(batch.settings["num_top"].max(initial=0)), self._model.vocab_size)
        is_fused = self._can_fuse(batch)
        order, num_plain = is_fused.argsort(kind="stable"), int((~is_fused).sum())
        if is_mixed := 0 < num_plain < len(order):
            hidden = hidden[upload(order, hidden.device)]
        new_signals: _NewSignals = []
        of_rows, of_candidates = list[torch.Tensor](), list[torch.Tensor]()
        for tile in _tiles(0, num_plain, self._tile_rows):
            lines, candidates = self._sample(hidden[tile], batch, order[tile], num_top, new_signals)
            of_rows.append(lines)
            of_candidates += [] if candidates is None else [candidates]
        for tile in _tiles(num_plain, len(order), self._fused_tile_rows):
            of_rows.append(self._renoise(hidden[tile], batch, order[tile], num_top, new_signals))
        table = torch.cat(of_rows + of_candidates)
        if is_mixed:
            table[: len(order)] = table[upload(order.argsort(), table.device)]
        # Last, because a pass that fails is fed again, and must then read the old ones.
        for slots, signals in new_signals:
            assert self._signals is not None
            self._signals[slots] = signals
        return partial(_fetch, table, batch.candidates)

    def _can_fuse(self, batch: SamplingBatch) -> np.ndarray:
        """Return which rows are renoised, and ask for nothing that the kernel does not do."""
        settings = batch.settings
        if not (self._model.fuses_renoising and batch.renoising):
            return np.zeros(len(settings), bool)
        flags: np.ndarray = (batch.renoising.temperatures > 0) & ~settings["tempered"]
        flags &= (settings["temperature"] == 0) | ~_is_filtered(settings)
        flags[batch.constrained] = False
        for penalties in filter(None, (batch.biases, batch.penalties)):
            flags &= penalties.counts == 0
        return flags & (batch.candidates.lists.lengths == 0) if batch.candidates else flags

    def _renoise(
        self,
        hidden: torch.Tensor,
        batch: SamplingBatch,
        tile: np.ndarray,
        num_top: int,
        new_signals: _NewSignals,
    ) -> torch.Tensor:
        """Return the lines that `_sample` would, from one kernel."""
        from dfastllm.engine.kernels.triton_sampling import renoise

        model, device = self._model, hidden.device
        assert batch.renoising and model.soft_cap
        temperatures, slots = (column[tile] for column in batch.renoising)
        highest_bans = np.where(batch.bans_stops[tile], 0, _STOP)
        settings = np.stack([temperatures, batch.settings["temperature"][tile], highest_bans], 1)
        noise = gumbel_noise(upload(batch.keys[tile], device), model.vocab_size)
        logits = model.uncapped_logits(hidden)
        step = renoise(
            logits, model.soft_cap, upload(settings, device), self._bans, noise, model.dtype
        )
        signals = model.expected_embedding(step.weights).div_(step.totals)
        new_signals.append((upload(slots.astype(np.int64), device), signals))
        columns = [step.best, step.logprobs, step.confidence, step.entropy, step.draws]
        if num_top:
            top, top_ids = logits.topk(num_top, dim=1)
            columns += [top_ids.float(), (model.capped(top) - step.log_totals).clamp(max=0)]
        return torch.cat(columns, dim=1)

    def _sample(
        self,
        hidden: torch.Tensor,
        batch: SamplingBatch,
        tile: np.ndarray,
        num_top: int,
        new_signals: _NewSignals,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Return [rows, 5 + 2 * num_top]: token, logprob, confidence, score, draw, and the top.

        Also return the candidates' lines, which are as wide.
        """
        logits = self._model.logits(hidden)
        settings, device = batch.settings.take(tile), logits.device
        span = tile[0], tile[-1] + 1  # the rows in it that the tile skips have no mask or candidate
        masks = slice(*batch.constrained.searchsorted(span))
        constrained = None
        if masks.start < masks.stop:
            constrained = upload(tile.searchsorted(batch.constrained[masks]), device)
            allowed = upload(batch.allowed[masks], device)
            logits[constrained] = logits[constrained].masked_fill(~allowed, -math.inf)
        logprobs = logits.log_softmax(dim=1)
        top_logprobs, top_ids = logprobs.topk(num_top, dim=1) if num_top else [logits[:, :0]] * 2

        adjusted = logprobs  # the distribution that confidence is read from
        if changes := [p for p in (batch.biases, batch.penalties) if p and p.counts[tile].any()]:
            for penalties in changes:
                _penalise(logits, penalties, tile)
            adjusted = logits.log_softmax(dim=1)
        candidates = None
        if batch.candidates:
            here = slice(*batch.candidates.lists.owner.searchsorted(span))
            cells = tile.searchsorted(batch.candidates.lists.owner[here]) * logits.shape[1]
            index = upload(cells + batch.candidates.token_ids[here], device)
            pairs = torch.stack([logprobs.view(-1)[index], adjusted.view(-1)[index]], dim=1)
            candidates = torch.nn.functional.pad(pairs, (0, 3 + 2 * num_top))
        self._ban(logits, constrained, batch.bans_stops[tile].nonzero()[0])

        renoising = batch.renoising and Renoising(*(column[tile] for column in batch.renoising))
        if renoising:
            logits /= _column(
                np.where(renoising.temperatures > 0, renoising.temperatures, 1), device
            )
        token_ids = _argmax(logits)
        is_drawn = settings["temperature"] > 0
        # Filters cannot change a greedy token, but they do change a tempered confidence.
        is_shaped = is_drawn | (settings["tempered"] & _is_filtered(settings))
        if len(shaped := is_shaped.nonzero()[0]):
            rows, own = upload(shaped, device), settings.take(shaped)
            distribution = shape_logits(logits[rows], own, self._model.keep_top)
            drawn = draw(distribution, upload(batch.keys[tile][shaped], device))
            token_ids[rows] = drawn.where(upload(is_drawn[shaped], device), token_ids[rows])
            if own["tempered"].any():
                tempered = _column(own["tempered"], device)
                adjusted = adjusted.index_put((rows,), distribution.where(tempered, adjusted[rows]))

        chosen = token_ids[:, None]
        confidence, draws = adjusted.gather(1, chosen).exp(), chosen.float()
        scores = _scores(adjusted, confidence, settings["score"])
        if renoising and len(own_rows := renoising.temperatures.nonzero()[0]):
            rows, slots = upload(own_rows, device), renoising.slots[own_rows]
            chosen[rows], scores[rows] = self._condition(logits[rows], slots, new_signals)
        columns = [chosen.float(), logprobs.gather(1, chosen), confidence, scores, draws]
        return torch.cat([*columns, top_ids.float(), top_logprobs], dim=1), candidates

    def _condition(
        self, logits: torch.Tensor, slots: np.ndarray, new_signals: _NewSignals
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Note each row's signal for its next step, and return its best token and its entropy."""
        probs, places = logits.softmax(dim=1), upload(slots.astype(np.int64), logits.device)
        new_signals.append((places, self._model.expected_embedding(probs)))
        entropy = torch.special.entr(probs).sum(dim=1, keepdim=True)
        return _argmax(logits)[:, None], entropy

    def _ban(
        self, logits: torch.Tensor, constrained: torch.Tensor | None, guarded: np.ndarray
    ) -> None:
        if constrained is None:
            logits.index_fill_(1, self._banned, -math.inf)
        else:
            # A grammar's mask has its own bans, and may let an encoder end with its separator.
            under_mask = logits[constrained]
            logits.index_fill_(1, self._banned, -math.inf)[constrained] = under_mask
        if len(guarded):
            cells = (guarded[:, None] * logits.shape[1] + self._stops).ravel()
            logits.view(-1).index_fill_(0, upload(cells, logits.device), -math.inf)


def _tiles(start: int, stop: int, size: int) -> list[slice]:
    return [slice(first, min(first + size, stop)) for first in range(start, stop, size)]


def _fetch(table: torch.Tensor, wanted: Candidates | None) -> Sampled:
    host = table.cpu().numpy()
    host, pairs = np.split(host, [len(host) - (len(wanted.token_ids) if wanted else 0)])
    values = wanted.by_row(pairs[:, :2]) if wanted else np.empty(len(host), object)
    logprobs, confidence, scores = host[:, 1:4].T.astype(np.float64, order="C")
    top = host[:, 5:].reshape(len(host), 2, (host.shape[1] - 5) // 2)
    token_ids, draws = host[:, [0, 4]].T.astype(np.int64, order="C")
    return Sampled(token_ids, logprobs, confidence, scores, top, values, draws)


def _argmax(logits: torch.Tensor) -> torch.Tensor:
    # On a CPU, NumPy's is over ten times as fast as torch's.
    return torch.from_numpy(logits.numpy().argmax(1)) if logits.is_cpu else logits.argmax(1)


def _column(values: np.ndarray, device: torch.device) -> torch.Tensor:
    return upload(values.copy(), device)[:, None]  # a field of a record has a stride of its own


def _is_filtered(settings: np.ndarray) -> np.ndarray:
    flags: np.ndarray = (settings["top_k"] > 0) | np.isfinite(settings["top_p"])
    flags |= settings["min_p"] > 0
    return flags


def shape_logits(logits: torch.Tensor, settings: np.ndarray, keep_top: KeepTop) -> torch.Tensor:
    """Apply temperature, min-p, top-k and top-p, as vLLM does, and return log-probabilities."""
    device, vocab, temperature = logits.device, logits.shape[1], settings["temperature"]
    logits = logits / _column(np.where(temperature > 0, temperature, 1), device)
    if settings["min_p"].any():
        floors = logits.amax(dim=1, keepdim=True) + _column(settings["min_p"], device).log()
        logits.masked_fill_(logits < floors, -math.inf)
    top_k, top_p = settings["top_k"].astype(np.float32), settings["top_p"]
    has_top_k = (top_k > 0) & (top_k < vocab)
    for is_filtered, limits, by_mass in (
        (has_top_k & ~settings["nucleus_first"], top_k, False),
        (np.isfinite(top_p), top_p, True),
        (has_top_k & settings["nucleus_first"], top_k, False),
    ):
        if is_filtered.all():
            keep_top(logits, limits.copy(), by_mass)
        elif is_filtered.any():
            rows = upload(is_filtered.nonzero()[0], device)
            keep_top(kept := logits[rows], limits[is_filtered], by_mass)
            logits[rows] = kept
    return logits.log_softmax(dim=1)


def _penalise(logits: torch.Tensor, penalties: Penalties, tile: np.ndarray) -> None:
    counts = penalties.counts[tile]
    entries, rows = ranges(penalties.starts[tile], counts), np.arange(len(counts)).repeat(counts)
    cells = rows * logits.shape[1] + penalties.token_ids[entries]
    columns = (cells, penalties.factors[entries], penalties.costs[entries])
    index, factor, cost = (upload(column, logits.device) for column in columns)
    seen = logits.view(-1)[index]
    logits.view(-1)[index] = torch.where(seen > 0, seen / factor, seen * factor) - cost


def _scores(adjusted: torch.Tensor, confidence: torch.Tensor, kinds: np.ndarray) -> torch.Tensor:
    scores = confidence.clone()
    if len(by_entropy := (kinds == BY_ENTROPY).nonzero()[0]):
        rows = upload(by_entropy, adjusted.device)
        probs = adjusted[rows].exp()
        scores[rows, 0] = (probs * (probs + 1e-10).log()).sum(dim=1)
    if len(by_margin := (kinds == BY_MARGIN).nonzero()[0]):
        rows = upload(by_margin, adjusted.device)
        best = adjusted[rows].topk(2, dim=1).values.exp()
        scores[rows, 0] = best[:, 0] - best[:, 1]
    return scores
