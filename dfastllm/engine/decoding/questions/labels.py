"""Reading labels, for `one_of` and for a form's blanks. Rows that share them decide together."""

import math
from collections.abc import Collection, Hashable, Sequence
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np
import torch

from dfastllm.api.outputs import Blank, CompletionOutput
from dfastllm.api.progress import Commit, StepRecord
from dfastllm.engine.decoding.choice import LOWEST_LOGPROB, given_commit
from dfastllm.engine.decoding.questions.blanks import BlankFiller
from dfastllm.engine.decoding.questions.form_tokens import LabelNode
from dfastllm.engine.decoding.questions.queries import (
    MASKED,
    Query,
    QueryChoice,
    Read,
    Reading,
    ReadingChoice,
)
from dfastllm.engine.decoding.spec import RequestSpec
from dfastllm.engine.kernels.sampling import draw, keep_top_by_sorting
from dfastllm.engine.runner.forward_batch import SAMPLING_SETTINGS, HeadName, sampling_settings
from dfastllm.engine.runner.sampler import shape_logits

# In place of a token: a label ends where a longer one goes on; every label's probability follows,
# as `top` with the labels' numbers, while `logprob` holds their mass; and a node has been visited,
# with its options' numbers and log-probabilities as `top`. A search repeats them with penalties.
_END, _PROBABILITIES, _VISIT = -1, -2, -3

_SHARE_WORTH_CHECKING = 0.02
_MOST_VISITS = 1024  # after these, a search follows only its best lead
_NOTHING = np.zeros(0)

# The option that is taken at each node on the way to a label.
_Path = tuple[tuple[LabelNode, int], ...]


class _Lead(NamedTuple):
    """Where the likeliest label may be: below a node, or else at the end of these decisions."""

    logprob: float
    node: LabelNode | None
    decisions: tuple[Commit, ...]


class LabelFiller(BlankFiller):
    """Walks the labels' trie, with a pass for each place where they part.

    There the next token is scored among those of the labels alone. A label that ends where another
    goes on gets what the longer ones leave. For probabilities, every such place is visited first.
    At temperature 0, the likeliest place is visited until a whole label is likelier than any.
    """

    def __init__(self, spec: RequestSpec, number: int, key: int) -> None:
        super().__init__(spec, number, key)
        self._visits: list[Commit] = []
        self._summary: Commit | None = None
        self._enter(self._blank.branches[0], 1)

    @property
    def next_node(self) -> LabelNode:
        """Where its next pass reads."""
        if self._spec.params.probabilities:
            return self._blank.branches[len(self._visits)]
        return self._leads[0].node or self._node

    @property
    def head(self) -> HeadName:
        """What reads there. `label_mass`, and a label that ends there, need every token's logit."""
        spec = self._spec
        if spec.params.probabilities or self.next_node.label is not None or spec.has_penalties:
            return HeadName.VOCABULARY
        return HeadName.CANDIDATES

    @property
    def is_trying(self) -> bool:
        """Whether it shows the start of a label that may lose."""
        return any(len(visit.top) > 1 for visit in self._visits) and not self.result

    @property
    def hides_next_token(self) -> bool:
        """Whether its next pass masks the first token of the text behind it, too.

        With that in sight, a model would have to write something before it, so no label could end.
        """
        sees_it = self._spec.model.family.geometry.sees_whole_canvas
        return sees_it and self.next_node.label is not None

    def shown(self, *, may_end: bool) -> tuple[list[int], int]:
        """See `BlankFiller`."""
        if self.result:
            return [commit.token_id for commit in self.commits], 0
        node = self.next_node
        return list(node.tokens), _num_masks((node.shortest, node.longest), may_end)

    def reads(self, masks: range) -> list[Read]:
        """See `BlankFiller`."""
        return [Read(masks[0], self.next_node.children, head=self.head)]

    def decide(self, readings: Sequence[Reading]) -> list[Commit]:
        """See `BlankFiller`."""
        return self.decide_all([self], readings[0].values[None])[0]

    @classmethod
    def decide_all(cls, fillers: Sequence[Self], values: np.ndarray) -> list[list[Commit]]:
        """Return the decisions of some that have read the same node: [fillers, children, 2]."""
        first = fillers[0]
        node, options = first.next_node, _with_ending(first.next_node, values)
        if not first._spec.params.probabilities:
            picks = cls._pick(fillers, options[..., 1], len(node.tokens))
            each = zip(fillers, picks, _shares(options[..., 0]).tolist(), options, strict=True)
            return [filler._go_on(pick, shares, own) for filler, pick, shares, own in each]
        decisions = [
            [Commit(first._offset, _VISIT, 0.0, tuple(enumerate(logprobs)))]
            for logprobs in options[..., 0].tolist()
        ]
        if node is first._blank.branches[-1]:
            earlier = zip(*(filler._visits for filler in fillers), strict=True)
            visits = [np.array([visit.top for visit in each])[..., 1] for each in earlier]
            cls._decide_among_all(fillers, [*visits, options[..., 0]], decisions)
        return decisions

    def apply(self, commit: Commit, step: int) -> None:
        """See `BlankFiller`."""
        if commit.token_id == _VISIT:
            if not self._spec.params.probabilities:
                self._leads = self._leads_after(commit)
            self._visits.append(commit)
        elif commit.token_id == _PROBABILITIES:
            self._summary = commit
        elif commit.token_id == _END:
            self.commits[-1] = _with_logprob_added(self.commits[-1], commit.logprob)
            self._end()
        else:
            self._add(commit, step)
            self._enter(self._node.children[commit.token_id], step)

    def _go_on(self, pick: int, shares: list[float], values: np.ndarray) -> list[Commit]:
        """Take the option that was picked, unless another may lead to a likelier label."""
        node = self.next_node
        if self._spec.params.temperature or (node is self._node and not _below(node)[pick]):
            return [self._commit(node, pick, shares)]
        with_penalties = _shares(values[None, :, 1])[0].tolist()
        visit = Commit(self._offset, _VISIT, 0.0, (*enumerate(shares), *enumerate(with_penalties)))
        best = self._leads_after(visit)[0]
        return [visit] if best.node else [visit, *best.decisions]

    def _leads_after(self, visit: Commit) -> list[_Lead]:
        """Return the leads, likeliest first, as far as the first that is a whole label."""
        (total, node, decisions), *leads = self._leads
        assert node is not None
        below, logprobs = _below(node), [logprob for _, logprob in visit.top]
        shares, own = logprobs[: len(below)], logprobs[len(below) :]
        for option in sorted(range(len(below)), key=lambda option: -own[option]):
            made = (*decisions, self._commit(node, option, shares))
            leads.append(_Lead(total + own[option], below[option], made))
            if not below[option]:
                break
        leads.sort(key=lambda lead: -lead.logprob)
        count = next((count for count, lead in enumerate(leads, 1) if not lead.node), len(leads))
        return leads[: count if len(self._visits) < _MOST_VISITS else 1]

    def _enter(self, node: LabelNode, step: int) -> None:
        self._node, self._leads = node, [_Lead(0.0, node, ())]
        for token_id in node.tokens[len(self.commits) :]:
            self._add(given_commit(self._spec, self._offset, token_id), step)
        if not node.children:
            self._end()

    def _end(self) -> None:
        labels = self._blank.spec.labels
        assert self._node.label is not None
        self.result = Blank(labels[self._node.label])
        if self._summary:
            shares = self.result.probabilities = dict.fromkeys(labels, 0.0)
            for number, share in self._summary.top:
                shares[labels[number]] = share
            self.result.label_mass = self._summary.logprob

    @classmethod
    def _decide_among_all(
        cls, fillers: Sequence[Self], visits: list[np.ndarray], decisions: list[list[Commit]]
    ) -> None:
        """Add each one's label to its decisions, given [fillers, options] for every branch."""
        branches, offset = fillers[0]._blank.branches, fillers[0]._offset
        # For each node, and then each label: its log-probability among the labels, and among all.
        reached: dict[LabelNode, tuple[np.ndarray, _Path]] = {branches[0]: (np.zeros((2, 1)), ())}
        ends: dict[int, tuple[np.ndarray, _Path]] = {}
        shares = {}
        for node, logprobs in zip(branches, visits, strict=True):
            (total, path), own = reached[node], _shares(logprobs)
            steps, shares[node] = np.stack([own.T, logprobs.T], axis=1) + total, own.tolist()
            for option, child in enumerate([*node.children.values(), node][: len(steps)]):
                if child.children and child is not node:
                    reached[child] = steps[option], (*path, (node, option))
                else:
                    ends[child.label or 0] = steps[option], (*path, (node, option))
        numbers = sorted(ends)
        among_labels, among_all = np.stack([ends[number][0] for number in numbers], axis=2)
        masses = np.minimum(1.0, np.exp(among_all).sum(axis=1)).tolist()
        probabilities, picks = np.exp(among_labels).tolist(), cls._pick(fillers, among_labels, 0)
        for row, (filler, made) in enumerate(zip(fillers, decisions, strict=True)):
            top = tuple(zip(numbers, probabilities[row], strict=True))
            made.append(Commit(offset, _PROBABILITIES, masses[row], top))
            for node, option in ends[numbers[picks[row]]][1]:
                made.append(filler._commit(node, option, shares[node][row]))

    def _commit(self, node: LabelNode, option: int, shares: list[float]) -> Commit:
        top: tuple[tuple[int, float], ...] = ()
        if count := self._spec.params.logprobs:
            ranked = sorted(zip(node.children, shares, strict=False), key=lambda pair: -pair[1])
            top = tuple(ranked[:count])
        return Commit(self._offset, [*node.children, _END][option], shares[option], top)

    @classmethod
    def _pick(cls, fillers: Sequence[Self], logprobs: np.ndarray, depth: int) -> list[int]:
        picks = logprobs.argmax(axis=1)
        if rows := [row for row, each in enumerate(fillers) if each._spec.params.temperature]:
            specs = [fillers[row]._spec for row in rows]
            each = [sampling_settings(spec.params, spec.decoding) for spec in specs]
            settings = np.array(each, SAMPLING_SETTINGS)
            logits = torch.from_numpy(logprobs[rows]).float()
            keys = torch.tensor([fillers[row]._draw_key(depth) for row in rows])
            drawn = draw(shape_logits(logits, settings, keep_top_by_sorting), keys).numpy()
            picks[rows] = np.where(settings["temperature"] > 0, drawn, picks[rows])
        return list(picks.tolist())


class LabelChoice(ReadingChoice):
    """See `ReadingChoice`. The answer to `one_of`, which shows nothing until it is whole.

    A node's child gets the probability of all the ways to it. A way that only starts a word, as
    ` to` starts ` topping`, is checked in another pass, unless it is too unlikely to matter.
    """

    def __init__(self, spec: RequestSpec, index: int, log: Sequence[StepRecord] = ()) -> None:
        super().__init__(spec, index)
        self._filler = LabelFiller(spec, 0, self.key)
        self._check: int | None = None  # the way that its next pass checks
        self._values = self._is_unchecked = _NOTHING  # of all the ways, meanwhile
        self._ask()
        self._replay(log)

    @property
    def group(self) -> Hashable:
        """See `QueryChoice`."""
        return self._filler.next_node, self._check

    @classmethod
    def _decide_by_values(cls, choices: Sequence[Self]) -> None:
        node = choices[0]._filler.next_node
        values, is_unchecked = cls._ways_after(choices)
        scores = values[..., 1] - np.logaddexp.reduce(values[..., 1], axis=1, keepdims=True)
        floor = np.minimum(math.log(_SHARE_WORTH_CHECKING), scores.max(axis=1, keepdims=True))
        is_due = is_unchecked & (scores >= floor)
        checks, has_check = np.where(is_due, scores, -np.inf).argmax(axis=1), is_due.any(axis=1)
        for row in np.flatnonzero(has_check).tolist():
            choice = choices[row]
            choice._check = int(checks[row])
            choice._values, choice._is_unchecked = values[row], is_unchecked[row]
        if ready := [choices[row] for row in np.flatnonzero(~has_check).tolist()]:
            options = np.logaddexp.reduceat(values[~has_check], node.first_ways, axis=1)
            if node.is_counted:
                options -= np.logaddexp.reduce(options, axis=1, keepdims=True)
            decisions = LabelFiller.decide_all([choice._filler for choice in ready], options)
            for choice, own in zip(ready, decisions, strict=True):
                choice._check = None
                for decision in own:
                    choice._filler.apply(decision, choice.passes + 1)
        for choice in choices:
            choice._ask()

    @classmethod
    def _ways_after(cls, choices: Sequence[Self]) -> tuple[np.ndarray, np.ndarray]:
        """Return [choices, ways, 2] as they now stand, and which ways have yet to be checked."""
        read = np.array([each.values[0] for each in choices], np.float64).clip(min=LOWEST_LOGPROB)
        if (check := choices[0]._check) is None:
            starts_word = [bool(way.following) for way in choices[0]._filler.next_node.ways]
            return read, np.tile(starts_word, (len(choices), 1))
        values = np.array([choice._values for choice in choices])
        is_unchecked = np.array([choice._is_unchecked for choice in choices])
        values[:, check] += np.logaddexp.reduce(read[..., :1], axis=1)
        is_unchecked[:, check] = False
        return values, is_unchecked

    def apply(self, commits: Sequence[Commit], num_final: int, ending: int) -> StepRecord:
        """See `Choice`."""
        if not (label := self._filler.result):
            return self._record()
        self.finish("stop")
        token_ids = tuple([commit.token_id for commit in self._filler.commits])
        return self._record(label.text, token_ids)

    def output(self) -> CompletionOutput:
        """See `Choice`."""
        filler = self._filler
        if not (label := filler.result):
            return self._output_of("", [], [])
        output = self._output_of(label.text, filler.commits, filler.steps)
        output.probabilities, output.label_mass = label.probabilities, label.label_mass
        return output

    def _ask(self) -> None:
        if self._filler.result:
            self.query = None
            return
        node = self._filler.next_node
        if self._check is None:
            lengths, tokens = (node.shortest, node.longest), _first_tokens(node)
            self.query = label_query(self, node.tokens, lengths, tokens, self._filler.head)
            if self._filler.hides_next_token:
                self.query = self._with_suffix_masked(self.query)
        else:
            token, following, num_left = node.ways[self._check]
            start, lengths = (*node.tokens, token), (num_left, num_left)
            self.query = label_query(self, start, lengths, following, HeadName.VOCABULARY)


@lru_cache(maxsize=256)
def _first_tokens(node: LabelNode) -> list[int]:
    return [way.token for way in node.ways]


@lru_cache(maxsize=256)
def _below(node: LabelNode) -> list[LabelNode | None]:
    """Return where each option parts again, or None if it settles the label."""
    below = [child if child.children else None for child in node.children.values()]
    return below if node.label is None else [*below, None]


def label_query(
    choice: QueryChoice,
    start: Sequence[int],
    lengths: tuple[int, int],
    candidates: Collection[int],
    head: HeadName,
) -> Query:
    """Ask for a label's next token. `lengths` are the fewest and the most that are left."""
    tokens = [*start, *[MASKED] * _num_masks(lengths, choice.may_end)]
    if ending := choice.spec.model.label_ending:
        end, padding = ending
        tokens = [*start, *[MASKED] * lengths[1], end]
        tokens += [padding] * (choice.spec.canvas.length - len(tokens))
    return Query(tokens, [Read(len(start), candidates, head=head)])


def _num_masks(lengths: tuple[int, int], may_end: bool) -> int:
    """A mask too many asks for a longer text, unless it can be padding."""
    shortest, longest = lengths
    return longest + 1 if may_end else shortest


def _with_ending(node: LabelNode, values: np.ndarray) -> np.ndarray:
    """Return each row's values for the children, and then the rest's if a label ends here."""
    options = np.maximum(values.astype(np.float64), LOWEST_LOGPROB)
    if node.label is None:
        return options
    rest = np.maximum(1 - np.exp(options).sum(axis=1, keepdims=True), math.ulp(0))
    return np.concatenate([options, np.log(rest)], axis=1)


def _with_logprob_added(commit: Commit, logprob: float) -> Commit:
    """A label's ending is no token, so the last token carries its log-probability."""
    top = [(token, own + logprob * (token == commit.token_id)) for token, own in commit.top]
    top.sort(key=lambda pair: -pair[1])
    return commit._replace(logprob=commit.logprob + logprob, top=tuple(top))


def _shares(logprobs: np.ndarray) -> np.ndarray:
    """Return each row's log-probabilities among its own options."""
    shares = logprobs - np.logaddexp.reduce(logprobs, axis=1, keepdims=True)
    return np.asarray(np.maximum(shares, LOWEST_LOGPROB))
