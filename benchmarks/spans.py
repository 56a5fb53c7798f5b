"""How well spans are found: `python -m benchmarks.spans EXAMPLES ROWS`."""

import csv
import random
import resource
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import mean
from time import process_time
from typing import Any

import click

from benchmarks.support import paired, print_machine, print_table
from dfastllm import Answer, DFastLLMConfig, DFastLLMEngine, SamplingParams, ValidationError
from dfastllm_producer import Client
from dfastllm_producer.jobs.accuracy import as_set, describe_spans, span_figures

Table = list[dict[str, Any]]
Figures = Iterator[tuple[str, str]]

_PLAIN_LABEL = "Message: {text}\nThis message is about"
_PLANTED_EVERY = 10


class Trial:
    """Examples and test rows. Every column but `id` and `text` is a span's right answers."""

    def __init__(self, examples: Path, rows: Path) -> None:
        self._examples, self._rows = _read(examples), _read(rows)
        self._names = [name for name in self._rows[0] if name not in ("id", "text")]

    def teach(self, client: Client, *, many: bool = False) -> dict[str, Any]:
        """Return the questions with their heads."""
        questions = {name: {"type": "span", "many": many} for name in self._names}
        return client.teach(self._examples, questions, template="{text}", progress=False)

    def untaught(self, wordings: Sequence[str]) -> dict[str, Any]:
        """Return the questions in words, which are their columns' names unless they are given."""
        words = wordings or [f"What is the {name.replace('_', ' ')}?" for name in self._names]
        pairs = zip(self._names, words, strict=True)
        return {name: {"type": "span", "instructions": text} for name, text in pairs}

    def quality(self, client: Client, questions: dict[str, Any], size: int | None) -> Figures:
        """All the spans of the first so many rows, counted together."""
        params = SamplingParams(questions=questions)
        rows = client.run(self._rows[:size], params, template="{text}", progress=False)
        if error := next((row["error"] for row in rows if row["error"]), None):
            raise ValidationError(error)
        cells = [(row, name) for row in rows for name in questions]
        given = [as_set(row[name]) for row, name in cells]
        wanted = [as_set(row[f"input_{name}"].strip() or None) for row, name in cells]
        yield f"{len(rows)} rows, on exact values", describe_spans(span_figures(given, wanted))
        invented = sum(value not in row["text"] for row, n in cells for value in as_set(row[n]))
        yield "Values that are not in the text", str(invented)
        for kind, is_present in (("Values", True), ("Empty answers", False)):
            own = [
                (one == other, row[f"{name}_confidence"], row.get(f"{name}_sure"))
                for (row, name), one, other in zip(cells, given, wanted, strict=True)
                if bool(one) == is_present
            ]
            if own:
                marks, confidences, sure = zip(*own, strict=True)
                sure_marks = [mark for mark, is_sure in zip(marks, sure, strict=True) if is_sure]
                yield (
                    kind,
                    (
                        f"{len(own)}: {mean(marks):.1%} right at a mean confidence of "
                        f"{mean(confidences):.1%}; sure {len(sure_marks)}, right {sum(sure_marks)}"
                    ),
                )

    def speed(self, client: Client, taught: dict[str, Any], rounds: int) -> Figures:
        """Against one label behind a prompt of the same length."""
        texts = [{"text": text} for text in dict.fromkeys(row["text"] for row in self._rows)]

        def run(params: SamplingParams, template: str) -> None:
            fresh = params.replace(cache_salt=str(random.random()))
            client.run(texts, fresh, template=template, progress=False)

        label = partial(run, SamplingParams(one_of=["money", "time"]), _PLAIN_LABEL)
        plain, own = paired(rounds, label, partial(run, SamplingParams(questions=taught), "{text}"))
        rates = f"{len(texts) / own:.1f} against {len(texts) / plain:.1f}"
        yield f"Rows/s with {len(taught)} spans, against one label", f"{plain / own:.2f}x ({rates})"

    def document(self, model: str, taught: dict[str, Any], num_words: int) -> Figures:
        """Test rows, one on each line. Every tenth has values, and the others have none."""
        rng, text, wanted, count = random.Random(0), list[str](), set[tuple[str, int, int]](), 0
        kinds = [[r for r in self._rows if any(map(r.get, self._names)) == has] for has in (0, 1)]
        length = 0
        while count < num_words:
            row = rng.choice(kinds[len(text) % _PLANTED_EVERY == 0] or self._rows)
            for name in filter(row.get, self._names):
                start = length + row["text"].find(row[name])
                wanted.add((name, start, start + len(row[name])))
            text.append(row["text"])
            length, count = length + len(row["text"]) + 1, count + len(row["text"].split())
        # A process of its own has a peak of its own.
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            answers, seconds, added = pool.submit(_ask, model, "\n".join(text), taught).result()
        found = {
            (name, at[0], at[1]) for name, each in answers.items() for at in each.offsets or ()
        }
        near = {(name, place) for name, start, end in wanted for place in range(start, end)}
        false = sum(all((n, p) not in near for p in range(start, end)) for n, start, end in found)
        yield (
            f"A text of {num_words:,} words",
            (
                f"{seconds:.1f} s of CPU, {added / 2**20:.0f} MB more; {len(found & wanted)} of "
                f"{len(wanted)} spans found exactly, and {false} where there is none"
            ),
        )


def _ask(model: str, text: str, taught: dict[str, Any]) -> tuple[dict[str, Answer], float, int]:
    """Return the answers, their time, and the bytes by which the peak of memory rose."""
    params = SamplingParams(questions=taught)
    with DFastLLMEngine(DFastLLMConfig(model=model, threads=1)) as engine:
        engine.generate(text[:2000], params)
        before, started_at = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, process_time()
        answers = engine.generate(text, params).outputs[0].answers or {}
        added = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
        return answers, process_time() - started_at, 1024 * added


def _read(file: Path) -> Table:
    with file.open(newline="", encoding="utf-8-sig") as text:
        return list(csv.DictReader(text))


@click.command()
@click.argument("examples", type=click.Path(exists=True, path_type=Path))
@click.argument("rows", type=click.Path(exists=True, path_type=Path))
@click.option("--model", default="answerdotai/ModernBERT-base", show_default=True)
@click.option("--untaught", is_flag=True, help="Ask a chat model, and teach nothing.")
@click.option("--ask", multiple=True, help="With --untaught, the question for each column in turn.")
@click.option("--sample", type=int, help="Score only the first so many rows.")
@click.option("--rounds", default=3, show_default=True, help="Of timing; 0 leaves it out.")
@click.option("--words", multiple=True, type=int, help="Also read a text of this length.")
def main(examples: Path, rows: Path, model: str, **options: Any) -> None:
    """Both files are CSV, with a column `text`, and one of answers for each span."""
    trial = Trial(examples, rows)

    def figures() -> Figures:
        with Client.local(model) as client:
            asked = trial.untaught(options["ask"]) if options["untaught"] else trial.teach(client)
            yield from trial.quality(client, asked, options["sample"])
            if options["rounds"]:
                yield from trial.speed(client, asked, options["rounds"])
            lists = trial.teach(client, many=True) if options["words"] else {}
        for count in options["words"]:
            yield from trial.document(model, lists, count)

    print_machine()
    print_table(["Work", "Result"], figures())


if __name__ == "__main__":
    main()
