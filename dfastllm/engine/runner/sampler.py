"""From hidden states to candidate tokens, for all of a pass's queries at once."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from dfastllm.engine.decoding.draws import draw
from dfastllm.engine.decoding.query import Candidates, Query
from dfastllm.engine.models.model import Model
from dfastllm.engine.transfer import upload

# A tile is a fixed number of kernel launches, so an accelerator gets larger ones. With top-p,
# a tile takes ten times its logits, which must fit the GPU's reserve.
_CPU_TILE_LOGITS, _ACCELERATOR_TILE_LOGITS = 2**24, 2**25
_GREEDY_BELOW = 1e-5


class Sampler:
    """Runs the head in tiles of bounded size, and makes one transfer to the host."""

    def __init__(self, model: Model, tile_logits: int | None = None) -> None:
        is_cpu = model.device.type == "cpu"
        tile_logits = tile_logits or (_CPU_TILE_LOGITS if is_cpu else _ACCELERATOR_TILE_LOGITS)
        self._model = model
        self._tile_rows = max(1, tile_logits // model.vocab_size)
        self._banned = torch.tensor(sorted(model.banned_ids), dtype=torch.long, device=model.device)
        self._stops = torch.tensor(sorted(model.stop_ids), dtype=torch.long, device=model.device)

    def sample(self, hidden: torch.Tensor, queries: Sequence[Query]) -> list[Candidates]:
        """Answer the queries, given a row of `hidden` for each of their offsets."""
        if not queries:
            return []
        num_top = min(max(query.params.logprobs or 0 for query in queries), self._model.vocab_size)
        tiles = zip(hidden.split(self._tile_rows), self._tiles(queries), strict=True)
        results = [
            self._sample_tile(self._model.logits(rows), tile, num_top) for rows, tile in tiles
        ]
        table = torch.cat(results).cpu().numpy()

        token_ids = table[:, 0].astype(np.int64).tolist()
        columns = [token_ids, *table[:, 1:4].T.tolist()]
        top = table[:, 4:].reshape(len(table), 2, num_top)
        answers, start = [], 0
        for query in queries:
            rows = slice(start, start + len(query.offsets))
            ids, logprobs, confidence, scores = (column[rows] for column in columns)
            answers.append(Candidates(ids, logprobs, confidence, scores, top[rows]))
            start = rows.stop
        return answers

    def _tiles(self, queries: Sequence[Query]) -> Iterator["_Tile"]:
        parts: list[Query] = []
        room = self._tile_rows
        for query in queries:
            while len(query.offsets) > room:
                if room:
                    parts.append(replace(query, offsets=query.offsets[:room]))
                    rest = query.offsets[room:]
                    query = replace(query, offsets=rest, allowed=None, guards_start=False)
                yield _Tile(parts, self._model.device)
                parts, room = [], self._tile_rows
            parts.append(query)
            room -= len(query.offsets)
        yield _Tile(parts, self._model.device)

    def _sample_tile(self, logits: torch.Tensor, tile: "_Tile", num_top: int) -> torch.Tensor:
        """Return [rows, 4 + 2 * num_top]: token, logprob, confidence, score, top ids and values."""
        if constrained := tile.where(lambda query: query.allowed is not None):
            allowed = constrained.tensor(np.stack(constrained.values(lambda query: query.allowed)))
            rows = constrained.first_rows
            logits[rows] = logits[rows].masked_fill(~allowed, -math.inf)
        logprobs = logits.log_softmax(dim=1)
        top_logprobs, top_ids = logprobs.topk(num_top, dim=1) if num_top else [logits[:, :0]] * 2

        belief = logprobs  # the distribution that confidence is read from
        if penalised := tile.where(lambda query: query.penalties is not None):
            _penalise(logits, penalised)
            belief = logits.log_softmax(dim=1)
        if constrained:
            # A grammar's mask has its own bans, and may let an encoder end with its separator.
            under_mask = logits[constrained.first_rows]
            logits.index_fill_(1, self._banned, -math.inf)[constrained.first_rows] = under_mask
        else:
            logits.index_fill_(1, self._banned, -math.inf)
        if guarded := tile.where(lambda query: query.guards_start):
            cells = guarded.first_rows[:, None] * logits.shape[1] + self._stops
            logits.view(-1).index_fill_(0, cells.flatten(), -math.inf)

        token_ids = logits.max(dim=1).indices
        if shaped := tile.where(_is_shaped):
            rows = shaped.rows
            distribution = _shape(logits[rows], shaped)
            drawn = draw(distribution, shaped.row_keys())
            token_ids[rows] = drawn.where(shaped.column(_is_sampled)[:, 0], token_ids[rows])
            if shaped.where(lambda query: query.decoding.tempered):
                tempered = shaped.column(lambda query: query.decoding.tempered)
                belief = belief.index_put((rows,), distribution.where(tempered, belief[rows]))

        chosen = token_ids[:, None]
        confidence = belief.gather(1, chosen).exp()
        scores = _scores(belief, confidence, tile)
        columns = [chosen.float(), logprobs.gather(1, chosen), confidence, scores]
        return torch.cat([*columns, top_ids.float(), top_logprobs], dim=1)


class _Tile:
    """Some queries, and the rows of a tile that they occupy."""

    def __init__(
        self, queries: list[Query], device: torch.device, starts: list[int] | None = None
    ) -> None:
        self.queries = queries
        self._device = device
        self._sizes = [len(query.offsets) for query in queries]
        self.starts: list[int] = starts or np.cumsum([0, *self._sizes[:-1]]).tolist()

    def where(self, condition: Callable[[Query], bool]) -> "_Tile | None":
        kept = [i for i, query in enumerate(self.queries) if condition(query)]
        if not kept:
            return None
        return _Tile([self.queries[i] for i in kept], self._device, [self.starts[i] for i in kept])

    def renumbered(self) -> "_Tile":
        """The same queries, with their rows counted as in a tensor that holds only theirs."""
        return _Tile(self.queries, self._device)

    @property
    def rows(self) -> torch.Tensor:
        spans = zip(self.starts, self._sizes, strict=True)
        return self.tensor(np.concatenate([np.arange(start, start + n) for start, n in spans]))

    @property
    def first_rows(self) -> torch.Tensor:
        return self.tensor(np.array(self.starts))

    def values(self, getter: Callable[[Query], Any]) -> list[Any]:
        return [getter(query) for query in self.queries]

    def column(self, getter: Callable[[Query], Any]) -> torch.Tensor:
        return self.tensor(np.repeat(self.values(getter), self._sizes))[:, None]

    def row_keys(self) -> torch.Tensor:
        offsets = np.concatenate(self.values(lambda query: query.offsets))
        return self.column(lambda query: query.step_key)[:, 0] ^ self.tensor(offsets)

    def tensor(self, array: np.ndarray) -> torch.Tensor:
        return upload(array, self._device)


def _is_sampled(query: Query) -> bool:
    return query.params.temperature >= _GREEDY_BELOW


def _is_filtered(query: Query) -> bool:
    return query.params.top_k > 0 or query.params.top_p < 1


def _is_shaped(query: Query) -> bool:
    # Filters cannot change a greedy token, but they do change a tempered confidence.
    return _is_sampled(query) or (query.decoding.tempered and _is_filtered(query))


def _shape(logits: torch.Tensor, tile: _Tile) -> torch.Tensor:
    """Apply temperature, top-k and top-p, and return log-probabilities."""
    logits = logits / tile.column(lambda q: q.params.temperature if _is_sampled(q) else 1.0)
    if filtered := tile.renumbered().where(_is_filtered):
        rows, vocab = filtered.rows, logits.shape[1]
        ranked, token_ids = logits[rows].sort(dim=1, descending=True, stable=True)
        top_k = filtered.column(lambda q: q.params.top_k if q.params.top_k > 0 else vocab)
        top_p = filtered.column(lambda q: q.params.top_p if q.params.top_p < 1 else math.inf)
        nucleus_first = filtered.column(lambda q: q.decoding.defaults.nucleus_first)
        dropped = torch.arange(vocab, device=logits.device) >= top_k
        probs = ranked.masked_fill(dropped & ~nucleus_first, -math.inf).softmax(dim=1)
        dropped[:, 1:] |= probs.cumsum(dim=1)[:, :-1] >= top_p
        logits[rows] = ranked.scatter(1, token_ids, ranked.masked_fill(dropped, -math.inf))
    return logits.log_softmax(dim=1)


def _penalise(logits: torch.Tensor, tile: _Tile) -> None:
    parts = []
    for query, start in zip(tile.queries, tile.starts, strict=True):
        assert query.penalties is not None
        params, (token_ids, counts), size = query.params, query.penalties, len(query.offsets)
        cells = np.arange(start, start + size)[:, None] * logits.shape[1] + token_ids
        cost = params.frequency_penalty * counts + params.presence_penalty * (counts > 0)
        factors = np.full(cells.size, params.repetition_penalty)
        parts.append((cells.ravel(), factors, np.tile(cost, size)))
    index, factor, subtracted = (tile.tensor(np.concatenate(x)) for x in zip(*parts, strict=True))
    seen = logits.view(-1)[index]
    logits.view(-1)[index] = torch.where(seen > 0, seen / factor, seen * factor) - subtracted


def _scores(belief: torch.Tensor, confidence: torch.Tensor, tile: _Tile) -> torch.Tensor:
    scores = confidence.clone()
    if by_entropy := tile.where(lambda query: query.decoding.order == "entropy"):
        rows = by_entropy.rows
        probs = belief[rows].exp()
        scores[rows, 0] = (probs * (probs + 1e-10).log()).sum(dim=1)
    if by_margin := tile.where(lambda query: query.decoding.order == "topk_margin"):
        rows = by_margin.rows
        best = belief[rows].topk(2, dim=1).values.exp()
        scores[rows, 0] = best[:, 0] - best[:, 1]
    return scores
