"""A form in tokens. `one_of` is a form of one blank, with no pinned text."""

import re
import reprlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from dfastllm.engine.decoding.spelling import Speller
from dfastllm.forms import BlankSpec, Form
from dfastllm.spacing import spaced


@dataclass(eq=False, slots=True)
class LabelNode:
    """A place in a trie of labels where they part, or where one ends.

    Attributes:
        tokens: All that lead here.
        label: The number of the label that ends here.
        children: By their next token.
        shortest: The fewest tokens from here to the end of a longer label.
        longest: The most.
    """

    tokens: tuple[int, ...]
    label: int | None = None
    children: dict[int, "LabelNode"] = field(default_factory=dict)
    shortest: int = 0
    longest: int = 0


@dataclass(frozen=True, slots=True)
class BlankLayout:
    """One blank.

    Attributes:
        spec: As it was written.
        has_space: Its first token carries the space that the form has before it.
        branches: The nodes of its labels that have children, parents first.
        ending: Finds where free text runs into what follows the blank.
    """

    spec: BlankSpec
    has_space: bool
    branches: Sequence[LabelNode]
    ending: re.Pattern[str]

    @property
    def most_tokens(self) -> int:
        """The positions that it can take."""
        if self.branches:
            return len(self.branches[0].tokens) + self.branches[0].longest
        return self.spec.max_tokens + self.has_space


@dataclass(frozen=True, slots=True)
class FormLayout:
    """Each blank stands between two pieces of pinned text, given as text and as tokens."""

    texts: Sequence[str]
    pinned: Sequence[Sequence[int]]
    blanks: Sequence[BlankLayout]
    speller: Speller

    @property
    def most_tokens(self) -> int:
        """The positions that it can take."""
        return sum(map(len, self.pinned)) + sum(blank.most_tokens for blank in self.blanks)


def lay_out(form: Form, speller: Speller, wants_space: bool, scores_start: bool) -> FormLayout:
    """Tokenize a form, for a prompt that does or does not want a space behind it.

    With `scores_start`, the tokens that all of a blank's labels begin with get nodes too.

    Raises:
        ValueError: If the model cannot spell it, or cannot tell its labels apart.
    """
    first = form.pinned[0]
    texts, blanks = [spaced(first, wants_space), *form.pinned[1:]], []
    for number, blank in enumerate(form.blanks):
        has_space = texts[number].endswith(" ")
        texts[number] = texts[number].removesuffix(" ")
        if has_space:
            spellings = [f" {label}" for label in blank.labels]
        else:
            has_space = wants_space and number == 0 and not first
            spellings = [spaced(label.lstrip(" ") or label, has_space) for label in blank.labels]
        branches = _branches(
            blank.labels, [tuple(speller.natural(each)) for each in spellings], scores_start
        )
        blanks.append(BlankLayout(blank, has_space, branches, _ending(form.pinned[number + 1])))
    return FormLayout(form.pinned, [speller.natural(text) for text in texts], blanks, speller)


def _branches(
    labels: Sequence[str], spellings: Sequence[tuple[int, ...]], scores_start: bool
) -> list[LabelNode]:
    number_of: dict[tuple[int, ...], int] = {}
    for number, tokens in enumerate(spellings):
        twin, label = labels[number_of.setdefault(tokens, number)], labels[number]
        if not tokens or twin.strip() != label.strip():
            other = reprlib.repr(twin if tokens else "")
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
