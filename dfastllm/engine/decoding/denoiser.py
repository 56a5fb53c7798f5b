"""A choice's turn in a pass: what to ask the sampler, and what to commit of its answer."""

import math

from dfastllm.engine.decoding import rules
from dfastllm.engine.decoding.choice import Choice
from dfastllm.engine.decoding.draws import random_key, random_scores
from dfastllm.engine.decoding.query import LOWEST_LOGPROB, Candidates, Query
from dfastllm.errors import GenerationError
from dfastllm.progress import Commit


def ask(choice: Choice) -> Query:
    """Return the query for a choice's next pass. Nothing is changed."""
    task, decoding = choice.task, choice.task.decoding
    if decoding.edit_threshold is not None:
        offsets = list(choice.block)
    else:
        offsets = choice.open_offsets()
        if _opens_alone(choice):
            del offsets[1:]
        elif decoding.order == "left_to_right":
            del offsets[_bounds(choice, len(offsets))[1] :]
    may_be_empty = choice.grammar is not None or task.params.suffix is not None
    return Query(
        offsets=offsets,
        params=task.params,
        decoding=decoding,
        step_key=random_key(choice.key, choice.step),
        penalties=choice.penalties(),
        allowed=choice.grammar.allowed(task.stop_ids) if choice.grammar else None,
        guards_start=decoding.defer_stops and offsets[0] == 0 and not may_be_empty,
    )


def decide(choice: Choice, query: Query, candidates: Candidates) -> list[Commit]:
    """Return what the pass commits. Nothing is changed."""
    if any(map(math.isnan, candidates.logprobs)):
        dtype = choice.task.model.dtype_name
        cure = "check the weights" if dtype == "float32" else "try --dtype float32"
        raise GenerationError(
            f"the model's logits are NaN with dtype {dtype}: {cure}", cause="NaN logits"
        )
    current = [choice.token_at(offset) for offset in query.offsets]
    open_rows = [row for row, token in enumerate(current) if token is None]
    rows = _fill(choice, query, candidates, open_rows) if open_rows else []
    if (edit_threshold := query.decoding.edit_threshold) is not None:
        rows += [
            row
            for row, token in enumerate(current)
            if token not in (None, candidates.token_ids[row])
            and candidates.confidence[row] > edit_threshold
        ]
    return [_commit(choice, query, candidates, row) for row in rows]


def _fill(choice: Choice, query: Query, candidates: Candidates, rows: list[int]) -> list[int]:
    task, decoding = choice.task, query.decoding
    token_ids = [candidates.token_ids[row] for row in rows]
    if decoding.order in ("random", "origin"):
        scores = random_scores(query.step_key, len(rows))
    else:
        scores = [candidates.scores[row] for row in rows]
    chosen = rules.choose(
        decoding,
        *_bounds(choice, len(choice.open_offsets())),
        confidence=[candidates.confidence[row] for row in rows],
        score=scores,
        is_deferred=[decoding.defer_stops and token in task.model.stop_ids for token in token_ids],
    )
    if choice.grammar is not None:
        # The first token was drawn under the grammar's mask. The rest of the run is a draft.
        draft = token_ids[: max(1, rules.leading_run(chosen))]
        return rows[: max(1, choice.grammar.count_valid(draft, task.stop_ids))]
    return [rows[index] for index in chosen]


def _bounds(choice: Choice, num_open: int) -> tuple[int, int]:
    """Return the fewest and the most tokens that this pass commits."""
    decoding, quotas, step = choice.task.decoding, choice.quotas, choice.block_step
    quota, limit = quotas[min(step, len(quotas) - 1)], num_open
    if decoding.threshold is None and decoding.factor is None:
        limit = quota
    elif decoding.steps is not None and decoding.defaults.quota_is_cap:
        num_filled = len(choice.block) - num_open
        quota, limit = 1, max(1, sum(quotas[: step + 1]) - num_filled)
    return quota, min(limit, decoding.max_parallel_tokens or limit)


def _opens_alone(choice: Choice) -> bool:
    """Whether the makers' sampler takes this token from the previous block, before any other."""
    task, grid = choice.task, choice.task.canvas.grid
    if not (grid and task.model.family.shift and task.params.mode == "standard"):
        return False
    position = len(task.canvas.prompt_ids) + choice.block.start
    return choice.block_step == 0 and grid.block_start(position) == position


def _commit(choice: Choice, query: Query, candidates: Candidates, row: int) -> Commit:
    top: tuple[tuple[int, float], ...] = ()
    if count := query.params.logprobs:
        size = choice.task.model.tokenizer.size
        pairs = candidates.top[row, :, :count].T.tolist()
        top = tuple((int(t), value) for t, value in pairs if value > LOWEST_LOGPROB and t < size)
    logprob = max(candidates.logprobs[row], LOWEST_LOGPROB)
    return Commit(query.offsets[row], candidates.token_ids[row], logprob, top)
