"""A form in tokens. `one_of` is a form of one blank, with no pinned text."""

import json
import re
import reprlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from dfastllm.api.forms import BlankSpec, Form, parse_form, spaced
from dfastllm.api.params import SamplingParams
from dfastllm.engine.decoding.config import DecodingConfig
from dfastllm.engine.decoding.text.grammar import cannot_enforce, grammar_source
from dfastllm.engine.models.model import Model
from dfastllm.engine.tokenizing import Speller
from dfastllm.errors import ValidationError

_MOST_BRANCHES = 1024
_MOST_PROBABILITIES = 2**16  # they are all worked out in one step
_CLOSING_SIGNS = (".", ",", ";", "!", "?", "\n", "\n\n", "。")
CHECK_ROOM = 5  # the masks behind a full blank, to see whether the model would go on

Tokens = tuple[int, ...]

_LONGEST_CHARACTER = 4  # bytes


class Spelling(NamedTuple):
    """A label in tokens.

    Attributes:
        tokens: What a pass shows of it.
        ways: For each of those, all the ways to write from there to the end of the word.
    """

    tokens: Tokens
    ways: list[list[Tokens]]


class Way(NamedTuple):
    """A token with which the model may go to a node's child.

    Attributes:
        token: The token.
        following: If it is only the start of a word, the tokens with which that can go on.
        num_left: The fewest tokens that such a word has behind it.
    """

    token: int
    following: Tokens = ()
    num_left: int = 0


@dataclass(eq=False, slots=True)
class LabelNode:
    """A place in a trie of labels where they part, or where one ends.

    Attributes:
        tokens: All that lead here.
        label: The number of the label that ends here.
        children: By their next token.
        shortest: The fewest tokens from here to the end of a longer label.
        longest: The most.
        ways: For `one_of`, those to all the children, in their order.
        first_ways: Where each child's begin.
        is_counted: The way here was judged together with the tokens that lead on.
    """

    tokens: tuple[int, ...]
    label: int | None = None
    children: dict[int, "LabelNode"] = field(default_factory=dict)
    shortest: int = 0
    longest: int = 0
    ways: list[Way] = field(default_factory=list)
    first_ways: list[int] = field(default_factory=list)
    is_counted: bool = False


@dataclass(frozen=True)
class TokenizedBlank:
    """One blank.

    Attributes:
        spec: As it was written.
        has_space: Its first token carries the space that the form has before it.
        branches: The nodes of its labels that have children, parents first.
        following: The pinned text behind it.
        ending: Finds where free text runs into that.
        ending_ids: Tokens with which a model would close free text.
    """

    spec: BlankSpec
    has_space: bool
    branches: Sequence[LabelNode]
    following: str
    ending: re.Pattern[str]
    ending_ids: frozenset[int]

    @cached_property
    def most_tokens(self) -> int:
        """The positions that it can take."""
        if self.branches:
            return max(
                len(node.tokens) + max([node.longest, *(1 + way.num_left for way in node.ways)])
                for node in self.branches
            )
        return self.spec.max_tokens + self.has_space


@dataclass(frozen=True, slots=True)
class TokenizedForm:
    """Each blank stands between two pieces of pinned text, given as text and as tokens."""

    texts: Sequence[str]
    pinned: Sequence[Sequence[int]]
    blanks: Sequence[TokenizedBlank]
    speller: Speller

    @property
    def most_tokens(self) -> int:
        """The positions that it can take."""
        return sum(map(len, self.pinned)) + sum(blank.most_tokens for blank in self.blanks)


class FormTokenizer:
    """Tokenizes forms and labels for one model. It caches them, since requests repeat them."""

    def __init__(self, speller: Speller) -> None:
        self._speller = speller
        self._tokenize_cached = lru_cache(maxsize=128)(self._tokenize)

    def tokenize(self, params: SamplingParams, wants_space: bool) -> TokenizedForm:
        """Return a request's form, or else its labels, as they are spelt behind its prompt."""
        name = "one_of" if params.form is None else "form"
        source = grammar_source(name, getattr(params, name))
        form = self._tokenize_cached(name, source, wants_space, params.probabilities)
        if isinstance(form, str):
            error = cannot_enforce(name, form)
            other = self._tokenize_cached(name, source, not wants_space, params.probabilities)
            if not isinstance(other, str):  # it would do behind another prompt
                error.code = None
            raise error
        if params.probabilities:
            _check_cost_of_probabilities(form, params.n)
        return form

    def _tokenize(
        self, name: str, source: str, wants_space: bool, scores_start: bool
    ) -> TokenizedForm | str:
        """Return a refusal as its reason, so that it is cached too."""
        value = json.loads(source)
        form = parse_form(value) if name == "form" else Form(("", ""), (BlankSpec("", (*value,)),))
        try:
            return _tokenize_form(form, self._speller, wants_space, scores_start, name == "one_of")
        except ValueError as error:
            return str(error)


def room_for(
    model: Model, decoding: DecodingConfig, tail_ids: list[int], needed: int, num_free: int = 0
) -> tuple[int, int]:
    """Return the positions that a form must have, and those that it takes if they fit.

    It writes up to `needed` tokens, and `num_free` of its blanks are free text.
    """
    geometry = model.family.geometry
    expects_stop = geometry.sees_whole_canvas or model.noise.pads_with_stop_tokens
    if expects_stop and model.stop_ids and not tail_ids:
        needed += 1  # or the longest label would look unfinished
    needed += CHECK_ROOM * bool(num_free)
    if geometry.sees_whole_canvas:  # it can check them all in one pass
        return needed, needed + CHECK_ROOM * max(0, num_free - 1)
    return needed, geometry.room_to_feed(needed, decoding.block_length)


def _check_cost_of_probabilities(form: TokenizedForm, n: int) -> None:
    if sum(len(blank.branches) for blank in form.blanks) > _MOST_BRANCHES:
        message = f"the labels part in over {_MOST_BRANCHES} places, and each takes a pass"
        raise ValidationError(f"{message}: leave out probabilities", field="probabilities")
    if n > 1 and n * sum(len(blank.spec.labels) for blank in form.blanks) > _MOST_PROBABILITIES:
        message = f"n choices of these labels have over {_MOST_PROBABILITIES} probabilities"
        raise ValidationError(f"{message}: lower n", field="n", value=n)


def _tokenize_form(
    form: Form, speller: Speller, wants_space: bool, scores_start: bool, by_words: bool
) -> TokenizedForm:
    """Tokenize a form, for a prompt that does or does not want a space behind it.

    With `scores_start`, the tokens that all of a blank's labels begin with get nodes too. Unless
    they are read `by_words`, labels are read token by token as they were typed, as a log has them.

    Raises:
        ValueError: If the model cannot spell it, or cannot tell its labels apart.
    """
    first = form.pinned[0]
    texts, blanks = [spaced(first, wants_space), *form.pinned[1:]], []
    closing = {ids[0] for sign in _CLOSING_SIGNS if len(ids := speller.exact(sign.encode())) == 1}
    for number, blank in enumerate(form.blanks):
        has_space = texts[number].endswith(" ")
        texts[number] = texts[number].removesuffix(" ")
        if has_space:
            spellings = [f" {label}" for label in blank.labels]
        else:
            has_space = wants_space and number == 0 and not first
            spellings = [spaced(label.lstrip(" ") or label, has_space) for label in blank.labels]
        typed = [tuple(speller.natural(each)) for each in spellings]
        if by_words:
            words = spell_words(blank.labels, typed, speller)
            branches = _branches(blank.labels, [each.tokens for each in words], scores_start)
            _add_ways(branches, words)
        else:
            branches = _branches(blank.labels, typed, scores_start)
        following = form.pinned[number + 1]
        ending_ids = frozenset(closing.union(speller.natural(following.removesuffix(" "))[:1]))
        blanks.append(
            TokenizedBlank(blank, has_space, branches, following, _ending(following), ending_ids)
        )
    return TokenizedForm(form.pinned, [speller.natural(text) for text in texts], blanks, speller)


def _branches(
    labels: Sequence[str], spellings: Sequence[tuple[int, ...]], scores_start: bool
) -> list[LabelNode]:
    number_of: dict[tuple[int, ...], int] = {}
    for number, tokens in enumerate(spellings):
        same, label = labels[number_of.setdefault(tokens, number)], labels[number]
        if not tokens or same.strip() != label.strip():
            other = reprlib.repr(same if tokens else "")
            raise ValueError(f"the model reads {reprlib.repr(label)} just as it reads {other}")
    if not labels:
        return []
    # A lone label parts from nothing, but a request needs one pass.
    start = _common_start([*number_of]) if len(number_of) > 1 else ()
    root = LabelNode(() if scores_start else start)
    branches = [(root, list(number_of))]
    for node, members in branches:
        depth, groups = len(node.tokens), defaultdict(list)
        longer = [tokens for tokens in members if len(tokens) > depth]
        node.label = number_of.get(node.tokens)
        node.shortest, node.longest = (pick(map(len, longer)) - depth for pick in (min, max))
        for tokens in longer:
            groups[tokens[depth]].append(tokens)
        for token, group in groups.items():
            tokens = start[: depth + 1] if depth < len(start) else _common_start(group)
            child = node.children[token] = LabelNode(tokens)
            if len(group) > 1:
                branches.append((child, group))
            else:
                child.label = number_of[child.tokens]
    return [node for node, _ in branches]


def _add_ways(branches: Sequence[LabelNode], spellings: Sequence[Spelling]) -> None:
    # For each child, and each token that leads there: what is then left of each word.
    rests: dict[LabelNode, dict[int, set[Tokens]]] = defaultdict(lambda: defaultdict(set))
    for tokens, ways in spellings:
        node = branches[0]
        while (depth := len(node.tokens)) < len(tokens):
            node = node.children[tokens[depth]]
            for way in ways[depth]:
                rests[node][way[0]].add(way[1:])
    for node in branches:
        has_rivals = len(node.children) > 1 or node.label is not None
        for shown, child in node.children.items():
            node.first_ways.append(len(node.ways))
            for token, left in rests[child].items():
                if () in left or (token == shown and not has_rivals):
                    node.ways.append(Way(token))
                elif has_rivals:
                    following = tuple(sorted({rest[0] for rest in left}))
                    node.ways.append(Way(token, following, min(map(len, left))))
                    child.is_counted |= token == shown and len(child.tokens) == len(node.tokens) + 1


def _common_start(spellings: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    first, last = min(spellings), max(spellings)
    return first[: next((n for n, token in enumerate(first) if token != last[n]), len(first))]


def _ending(following: str) -> re.Pattern[str]:
    """Free text ends at a line break, or where it writes the first word or sign of what follows."""
    patterns = [r"(?<=\S)\s*\n"]
    if (start := re.match(r"[ \t]*(\w+|\S)", following)) is None:
        patterns += [r"(?<=\S)\s"] if following and not following.strip(" \t") else []
    elif (sign := re.escape(start[1])) and re.match(r"\w", start[1]):
        patterns.append(rf"(?<=\S)\s+{sign}(?=\W)" if start[0] != start[1] else sign)
    elif start[1] in ".',:":  # but not inside example.com, it's, 1,000 or 12:30
        inner = r"\w" if start[1] in ".'" else r"\d"
        patterns.append(rf"(?<!{inner}){sign}|{sign}(?!{inner}|\Z)")
    else:
        patterns.append(rf"\s{sign}" if start[0] != start[1] else sign)
    return re.compile("|".join(patterns))


def spell_words(labels: Sequence[str], typed: Sequence[Tokens], speller: Speller) -> list[Spelling]:
    """Return the ways in which a model may write the words of labels, given their typed tokens."""
    distinct = {label.strip() for label in labels}
    case_matters = len({label.lower() for label in distinct}) < len(distinct)
    text = " ".join(labels)
    is_shouted = text.isupper() and bool(re.search(r"[^\W\d_]{3}", text))
    first_seen: dict[str, list[Tokens]] = {}  # so that labels which begin alike are shown alike

    @cache
    def forms_of(word: Tokens) -> list[Tokens]:
        data = speller.bytes_of(word)
        text = data.decode(errors="ignore")
        size = sum(map(_has_case, text))
        # A letter, or an abbreviation such as IT, is another word in lower case.
        is_fixed = size < 2 or (size == 2 and text.isupper() and not is_shouted)
        if case_matters or is_fixed or text.encode() != data:
            return [word]
        return first_seen.setdefault(text.lower(), _forms(word, text, speller))

    spellings = []
    for tokens in typed:
        shown, ways = list[int](), []
        for forms in map(forms_of, _words(tokens, speller)):
            shown += (own := forms[0])
            ways += [forms, *([own[start:]] for start in range(1, len(own)))]
        spellings.append(Spelling(tuple(shown), ways))
    return spellings


def _forms(typed: Tokens, text: str, speller: Speller) -> list[Tokens]:
    """Return a word in each case that is worth reading. The first is the one to show."""
    cases = text.lower(), text.title(), text.upper()
    whole: list[Tokens] = [(t,) for t in map(speller.find, cases) if t is not None]
    if whole:
        is_usual = len(typed) == 1 and not text.isupper()
        return list(dict.fromkeys([typed, *whole] if is_usual else [*whole, typed]))
    forms = [typed]
    for each in cases[:2]:
        with suppress(ValueError):  # the model has no tokens for it in that case
            forms.append(tuple(speller.natural(each)))
    return list(dict.fromkeys(forms))


def _words(tokens: Tokens, speller: Speller) -> Iterator[Tokens]:
    """Split tokens between words. Each digit or sign, and any uncased script, is a word."""
    pieces = [speller.bytes_of([token]) for token in tokens]
    data, starts = b"".join(pieces), [0]
    for number, place in enumerate(accumulate(map(len, pieces[:-1])), 1):
        before = data[max(0, place - _LONGEST_CHARACTER) : place].decode(errors="ignore")[-1:]
        after = data[place : place + _LONGEST_CHARACTER].decode(errors="ignore")[:1]
        is_inside = _has_case(before) and not (before.islower() and after.isupper())
        if not (_has_case(after) and (is_inside or pieces[number - 1] == b" ")):
            starts.append(number)
    return (tokens[start:end] for start, end in pairwise([*starts, len(tokens)]) if end)


def _has_case(character: str) -> bool:
    return character.lower() != character.upper()
