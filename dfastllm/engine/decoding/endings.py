"""Where answers end: at a stop token, with their grammar, or at `max_tokens`."""

import numpy as np

from dfastllm.engine.decoding.canvas import OPEN
from dfastllm.engine.decoding.state import AT_GRAMMAR_END, AT_LENGTH, AT_STOP_TOKEN, RUNNING
from dfastllm.engine.decoding.table import Positions, SequenceTable
from dfastllm.engine.models.model import Model


def finalise(model: Model, table: SequenceTable, rows: np.ndarray, settled: np.ndarray) -> None:
    """Make each row's tokens final up to its first open position, its ending, or `settled`."""
    state = table.state
    starts, max_ends = state["final_end"][rows], state["max_end"][rows]
    pending = Positions.between(rows, starts, np.minimum(settled, max_ends))
    cells = table.cells(pending)
    tokens, counts = table.tokens[cells], pending.lists.count_leading(table.status[cells] != OPEN)
    has_grammar = state["has_grammar"][rows]
    before_stop = pending.lists.count_leading(~is_stop(model, table, pending, tokens))
    stops = (before_stop < counts) & ~has_grammar
    ends = starts + np.where(stops, before_stop + 1, counts)
    state["final_end"][rows] = ends
    state["ending"][rows] = np.where(
        stops, AT_STOP_TOKEN, np.where(ends == max_ends, AT_LENGTH, RUNNING)
    )
    for number in has_grammar.nonzero()[0].tolist():
        with table.failing_alone(row := int(rows[number])):
            final = tokens[pending.lists.span(number)][: counts[number]]
            _follow_grammar(table, row, starts[number], final.tolist())


def is_stop(
    model: Model, table: SequenceTable, positions: Positions, tokens: np.ndarray
) -> np.ndarray:
    """Return whether the token at each position is one of its own request's stop tokens."""
    rows, lists = positions.rows, positions.lists
    flags: np.ndarray = model.is_stop[tokens] & ~table.state["ignores_stops"][rows][lists.owner]
    for number in table.state["has_own_stops"][rows].nonzero()[0].tolist():
        span, stop_ids = lists.span(number), table.choices[rows[number]].spec.stop_ids
        flags[span] = [token in stop_ids for token in tokens[span].tolist()]
    return flags


def _follow_grammar(table: SequenceTable, row: int, start: int, tokens: list[int]) -> None:
    choice, state = table.choices[row], table.state[row]
    assert choice.grammar is not None
    for end, token in enumerate(tokens, start + 1):
        if token in choice.spec.stop_ids and choice.grammar.is_valid:
            state["final_end"], state["ending"] = end, AT_STOP_TOKEN
            return
        choice.grammar.consume(token)
        if choice.grammar.has_ended:
            state["final_end"], state["ending"] = end, AT_GRAMMAR_END
            return
