"""One test in two forms: a short one for `make test`, and the rest for `make test-long`."""

from inspect import Parameter, Signature, getfullargspec
from itertools import product

import pytest
from hypothesis import given, seed, settings


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def all_pairs(firsts, seconds):
    """Return every pair. The short ones are the fewest in which each value has its turn."""
    firsts, seconds = list(firsts), list(seconds)
    turns = range(max(len(firsts), len(seconds)))
    short = [(firsts[turn % len(firsts)], seconds[turn % len(seconds)]) for turn in turns]
    return [pair if pair in short else long(*pair) for pair in product(firsts, seconds)]


def for_examples(few, many, **strategies):
    """Like `given`, with few examples and with many. Each case of a test draws its own."""

    def decorate(test):
        def run(request, num_examples, **fixtures):
            drawing = settings(max_examples=num_examples)(given(**strategies)(test))
            seed(request.node.name)(drawing)(**fixtures)

        names = [name for name in getfullargspec(test).args if name not in strategies]
        run.__signature__ = Signature(
            [
                Parameter(name, Parameter.KEYWORD_ONLY)
                for name in ("request", "num_examples", *names)
            ]
        )
        return pytest.mark.parametrize("num_examples", [few, long(many)])(run)

    return decorate
