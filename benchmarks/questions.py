"""How well questions are answered and taught: `python -m benchmarks.questions EXAMPLES ROWS`."""

import csv
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import click

from benchmarks.encoder_peer import by_regression, by_similarity
from benchmarks.support import paired, print_machine, print_table
from dfastllm import SamplingParams, ValidationError
from dfastllm_producer import Client

Table = list[dict[str, Any]]
Figures = Iterator[tuple[str, ...]]

_TRUTHS = {"true": True, "false": False}
_PLAIN_LABEL = "Message: {text}\nThis message is about"


class Trial:
    """Examples and test rows. Every column but `id` and `text` is a question's right answers."""

    def __init__(self, client: Client, examples: Path, rows: Path) -> None:
        self._client, self._examples, self._rows = client, _read(examples), _read(rows)
        names = [name for name in self._examples[0] if name not in ("id", "text")]
        self.tags = [n for n in names if all(row[n] in _TRUTHS for row in self._examples)]
        self.choices = [name for name in names if name not in self.tags]
        self._taught: dict[str, Any] = {}

    def choice(self, name: str, sizes: Sequence[int], num_left_out: int, draws: int) -> Figures:
        """Untaught, with some examples of each label, and with labels that it never saw."""
        labels, question = sorted({row[name] for row in self._examples}), {"type": "choice"}
        untaught = self._answer({name: question | {"choices": labels}}, self._rows)
        texts, known = _column(self._rows, "text"), _column(self._rows, name)
        answers = _column(untaught, name), by_similarity(labels, texts)
        yield f"{name}, untaught", *(_accuracy(each, known) for each in answers)
        for size in sizes:
            examples = _first(self._examples, name, size)
            self._taught |= self._teach({name: question}, examples)
            answered = self._answer({name: self._taught[name]}, self._rows)
            answers = _column(answered, name), self._ask_peer(name, examples)
            yield f"{name}, {size} examples of each", *(_accuracy(each, known) for each in answers)
            sure = [row for row in answered if row[f"{name}_sure"]]
            pair = _column(sure, name), _column(sure, f"input_{name}")
            right = f", and {_accuracy(*pair)} of them right" if sure else ""
            yield "Of those rows, sure at 0.95", f"{len(sure) / len(answered):.1%}{right}"
        if 0 < num_left_out <= len(labels) - 2:
            shares = []
            for seed in range(draws):
                unseen = random.Random(seed).sample(labels, num_left_out)
                seen = [row for row in self._examples if row[name] not in unseen]
                taught = self._teach({name: question}, _first(seen, name, sizes[-1]))
                answered = self._answer(taught, [row for row in self._rows if row[name] in unseen])
                shares.append(mean(row[f"{name}_sure"] for row in answered))
            each = ", ".join(f"{share:.0%}" for share in shares)
            yield f"Sure among {num_left_out} labels left out", f"{mean(shares):.1%} ({each})"

    def predicates(self) -> Figures:
        """Teach them together, and take the mean of their F1."""
        taught = self._teach({name: {"type": "predicate"} for name in self.tags}, self._examples)
        self._taught |= taught
        answered = self._answer(taught, self._rows)
        ours = {name: _column(answered, name) for name in self.tags}
        theirs = {n: [_TRUTHS[a] for a in self._ask_peer(n, self._examples)] for n in self.tags}
        work = f"{len(self.tags)} tags, {len(self._examples)} examples"
        yield work, self._mean_f1(ours), self._mean_f1(theirs)

    def speed(self, rounds: int) -> Figures:
        """All that was taught, against one label behind a prompt of the same length."""
        texts = [{"text": row["text"]} for row in self._rows]
        [row, *_] = self._client.submit_job(texts[:1], self._params(), template="{text}").results()
        yield "Passes a row, for all taught questions", str(row["usage"]["forward_passes"])

        def run(params: SamplingParams, template: str) -> None:
            fresh = params.replace(cache_salt=str(random.random()))
            self._client.run(texts, fresh, template=template, progress=False)

        label = partial(run, SamplingParams(one_of=["money", "time"]), _PLAIN_LABEL)
        plain, taught = paired(rounds, label, partial(run, self._params(), "{text}"))
        rates = f"{len(texts) / taught:.1f} against {len(texts) / plain:.1f}"
        work = f"Rows/s with {len(self._taught)} taught, against one plain label"
        yield work, f"{plain / taught:.2f}x ({rates})"

    def _ask_peer(self, name: str, examples: Table) -> list[str]:
        texts = _column(self._rows, "text")
        return by_regression(_column(examples, "text"), _column(examples, name), texts)

    def _mean_f1(self, answers: dict[str, list[bool]]) -> str:
        scores = {}
        for name, given in answers.items():
            pairs = Counter(zip(given, map(_TRUTHS.get, _column(self._rows, name)), strict=True))
            hits, misses = pairs[True, True], pairs[True, False] + pairs[False, True]
            scores[name] = 200 * hits / max(1, 2 * hits + misses)
        each = ", ".join(f"{name} {f1:.0f}" for name, f1 in scores.items())
        return f"F1 {mean(scores.values()):.1f} ({each})"

    def _params(self) -> SamplingParams:
        return SamplingParams(questions=self._taught)

    def _teach(self, questions: dict[str, Any], examples: Table) -> dict[str, Any]:
        return self._client.teach(examples, questions, template="{text}", progress=False)

    def _answer(self, questions: dict[str, Any], rows: Table) -> Table:
        params = SamplingParams(questions=questions)
        answered: Table = self._client.run(rows, params, template="{text}", progress=False)
        if error := next((row["error"] for row in answered if row["error"]), None):
            raise ValidationError(error)
        return answered


def _read(file: Path) -> Table:
    with file.open(newline="", encoding="utf-8-sig") as text:
        return list(csv.DictReader(text))


def _first(examples: Table, name: str, size: int) -> Table:
    counts, taken = Counter[str](), []
    for row in examples:
        counts[row[name]] += 1
        if counts[row[name]] <= size:
            taken.append(row)
    return taken


def _column(rows: Table, name: str) -> list[Any]:
    return [row[name] for row in rows]


def _accuracy(given: Sequence[str], known: Sequence[str]) -> str:
    return f"{mean(one == other for one, other in zip(given, known, strict=True)):.1%}"


@click.command()
@click.argument("examples", type=click.Path(exists=True, path_type=Path))
@click.argument("rows", type=click.Path(exists=True, path_type=Path))
@click.option("--model", default="answerdotai/ModernBERT-base", show_default=True)
@click.option("--each", multiple=True, type=int, default=[5, 20], help="Examples of each label.")
@click.option("--leave-out", default=20, show_default=True, help="Labels that are not taught.")
@click.option("--draws", default=3, show_default=True, help="Of the labels that are left out.")
@click.option("--rounds", default=3, show_default=True, help="Of timing; 0 leaves it out.")
def main(
    examples: Path, rows: Path, model: str, each: list[int], leave_out: int, draws: int, rounds: int
) -> None:
    """Both files are CSV, with a column `text`, and one of answers for each question."""

    def figures(trial: Trial) -> Figures:
        for name in trial.choices:
            yield from trial.choice(name, each, leave_out, draws)
        if trial.tags:
            yield from trial.predicates()
        if rounds:
            yield from trial.speed(rounds)

    print_machine()
    with Client.local(model) as client:
        print_table(
            ["Work", "Result", "A sentence encoder"], figures(Trial(client, examples, rows))
        )


if __name__ == "__main__":
    main()
