"""Teaching: workers read the examples, and the heads are fitted here."""

import random
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np

from dfastllm.api.answers import Array, ModelIdentity, bounded_logits, decode_array, encode_array
from dfastllm.api.params import SamplingParams
from dfastllm.api.questions import (
    MOST_QUESTIONS,
    FeaturesQuestion,
    Head,
    Question,
    check_askable,
    read_questions,
)
from dfastllm.api.states import RequestState
from dfastllm.api.validation import invalid
from dfastllm.broker.wire import MAX_PAYLOAD_BYTES
from dfastllm.errors import GenerationError, ModelNotFoundError, ValidationError
from dfastllm_producer.client.loop_thread import Invoke, invoke_here
from dfastllm_producer.client.session import Session
from dfastllm_producer.inputs.records import InputRecord
from dfastllm_producer.jobs.plan import JobPlan
from dfastllm_producer.jobs.results import RowResult
from dfastllm_producer.jobs.rows import RowRules, check_table
from dfastllm_producer.jobs.runner import run_job
from dfastllm_producer.jobs.tables import RowList, as_table
from dfastllm_producer.jobs.template import FixedText
from dfastllm_producer.outputs.columns import check_question_names, free_name
from dfastllm_producer.progress import Advance
from dfastllm_producer.teaching.evaluation import evaluate
from dfastllm_producer.teaching.examples import ExampleSet
from dfastllm_producer.teaching.fitting import Examples, Space, calibrate, fit
from dfastllm_producer.teaching.spans import SpanTeacher

Fields = dict[str, Any]

_MOST_UNTAUGHT = 2000  # each costs a pass for each question
_WINDOW = 1024  # a result takes up to 32 KB
_WINDOW_PIECES = 4096  # and for spans up to 11 KB more for each piece of its text
_FAMILIAR_SHARE = 0.99


class Teacher:
    """Checks its examples at once. `run` has the workers read them, and then `taught` fits.

    Attributes:
        total: The distinct examples, which progress counts.
    """

    def __init__(
        self,
        records: Iterable[InputRecord],
        columns: Collection[str],
        questions: Any,
        rules: RowRules,
        accuracy: float,
        place: str = "row",
    ) -> None:
        if isinstance(accuracy, bool) or not isinstance(accuracy, float) or not 0.5 <= accuracy < 1:
            raise invalid("accuracy", accuracy, "must be a share from 0.5 to below 1, such as 0.9")
        asked = read_questions(questions, drops_heads=True)
        check_question_names(asked)
        self._rules, self._accuracy = rules, accuracy
        self._set = ExampleSet(records, columns, asked, rules, place)
        self._asked = {name: self._set.questions.get(name, each) for name, each in asked.items()}
        self._spans = SpanTeacher(self._set) if self._set.spans else None
        self.total, self._num_texts = self._set.num_examples, len(self._set.rows)
        self._features_name = free_name("features", {name.lower() for name in asked}, "_")
        self._model: ModelIdentity | None = None
        self._features: Array = np.empty((0, 0))
        self._is_read = np.zeros(self._num_texts, bool)
        self._untaught: dict[str, dict[int, Array]] = {name: {} for name in asked}

    @classmethod
    def of_table(cls, examples: Any, questions: Any, rules: RowRules, accuracy: float) -> Self:
        """Take the examples that a program gives."""
        table = as_table(examples)
        table = RowList(examples) if table is None else table
        if not len(table):
            raise ValidationError("there are no examples", field="examples")
        rules = rules.for_columns(table.columns, table.float32_columns)
        check_table(rules, table)
        records = (rules.as_record(*row) for row in enumerate(table.rows(table.columns), start=1))
        return cls(records, table.columns, questions, rules, accuracy)

    async def run(self, session: Session, advance: Advance, invoke: Invoke = invoke_here) -> None:
        """Get every text's features, and the untaught answers for a sample. See `TableJob.run`."""
        untaught = {}
        for name, question in list(self._asked.items())[: MOST_QUESTIONS - 1]:
            with suppress(ValidationError):  # to be taught, a predicate needs no words
                check_askable({name: question})
                untaught[name] = question
        count = self._set.num_examples
        sample = sorted(random.Random(0).sample(range(count), min(count, _MOST_UNTAUGHT)))
        while untaught:
            try:
                await self._read(session, sample, untaught, advance, invoke)
                break
            except ValidationError as error:  # as an encoder refuses a predicate
                if error.field != "questions" or untaught.pop(error.value, None) is None:
                    raise
        await self._read(session, range(self._num_texts), {}, advance, invoke)

    def taught(self) -> dict[str, dict[str, Any]]:
        """Return the questions as JSON data, each with its head and its evaluation."""
        examples = {name: self._set.examples(name) for name in self._set.questions}
        self._set.warn_of_faults()
        fitted = self._spans.taught(self._accuracy) if self._spans else {}
        self._spans = None  # its states take much memory
        if examples:
            # A text that was left out takes the place of a real one, so that it adds no variance.
            read, unread = np.flatnonzero(self._is_read), np.flatnonzero(~self._is_read)
            self._features[unread] = self._features[np.resize(read, len(unread))]
            space, self._features = Space(self._features), np.empty((0, 0))
            fitted |= {name: self._teach(name, space, own) for name, own in examples.items()}
        return {name: self._sealed(each, *fitted[name]) for name, each in self._asked.items()}

    def _sealed(self, question: Question, fields: Fields, evaluation: Fields) -> Fields:
        assert self._model
        head = Head.seal(
            model=self._model.name,
            fingerprint=self._model.fingerprint,
            quantization=self._model.quantization,
            **FixedText.of(self._rules.template, self._rules.system)._asdict(),
            question=question.wording,
            **fields,
        )
        return question.to_dict() | {"evaluation": evaluation, "head": head.model_dump()}

    def _teach(self, name: str, space: Space, examples: Examples) -> tuple[Fields, Fields]:
        """Return a head's own fields, and its evaluation."""
        question, untaught = self._set.questions[name], self._untaught[name]
        fitted = fit(space, examples, len(question.labels), self._set.label_rows[name])
        radius = float(np.quantile(space.distances[examples.rows], _FAMILIAR_SHARE))
        logits, labels = fitted.held_out, examples.labels
        is_familiar = space.distances[examples.rows] <= radius
        reading: dict[str, Any] = {
            "weights": encode_array(fitted.weights, "<f2"),
            "biases": fitted.biases.tolist(),
            "center": encode_array(space.center, "<f4"),
            "scale": encode_array(space.scale, "<f4"),
            "radius": radius,
        }
        accuracies = {"head_accuracy": _accuracy(logits, labels), "untaught_accuracy": None}
        if (is_tried := np.isin(examples.rows, list(untaught))).any():
            plain = np.array([untaught[row] for row in examples.rows[is_tried]])
            accuracies["untaught_accuracy"] = own = _accuracy(plain, labels[is_tried])
            if own > _accuracy(logits[is_tried], labels[is_tried]):
                [sharpness], _ = calibrate(plain[..., None], labels[is_tried], num_positive=1)
                if sharpness:  # or it is no better than chance
                    reading = {"sharpness": float(sharpness)}
                    logits, labels = sharpness * plain, labels[is_tried]
                    is_familiar = np.ones(len(labels), bool)
        cutoffs, figures = evaluate(question, logits, labels, is_familiar, self._accuracy)
        evaluation: dict[str, Any] = {
            "examples": len(examples.rows),
            "duplicates": self._set.num_duplicates(name),
            "kept": "head" if "weights" in reading else "untaught",
        }
        return reading | {"cutoffs": cutoffs}, evaluation | figures | accuracies

    async def _read(
        self,
        session: Session,
        texts: Sequence[int],
        untaught: Mapping[str, Question],
        advance: Advance,
        invoke: Invoke,
    ) -> None:
        asked = {**untaught, self._features_name: FeaturesQuestion(pieces=bool(self._spans))}
        rules = replace(self._rules, params=SamplingParams(questions=asked, probabilities=True))
        rows = [self._set.rows[text] for text in texts if self._is_due(text)]
        plan = JobPlan.of(rules, rows, len(rows))
        pieces = self._spans.mean_pieces if self._spans else 0
        window = min(_WINDOW, 1 + int(_WINDOW_PIECES / (1 + pieces)))
        async with aclosing(run_job(session, plan, window=window)) as batches:
            async for batch in batches:
                for result in batch:
                    self._receive(result, untaught)
                num_examples = sum(result.number <= self.total for result in batch)
                await invoke(partial(advance, num_examples, 0))

    def _is_due(self, text: int) -> bool:
        return not (self._is_read[text] or text in self._set.left_out)

    def _receive(self, result: RowResult, untaught: Iterable[str]) -> None:
        text = result.number - 1
        if result.state == RequestState.ABORTED:
            raise GenerationError("the job that read the examples was aborted")
        if result.error:
            self._set.leave_out(text, result.error)
            return
        fields = result.row["fields"][self._features_name]
        features = decode_array(fields["features"], "<f2")
        model = ModelIdentity(*map(fields.get, ModelIdentity._fields))
        if self._model is None:
            self._check_size(len(features))
            self._model = model
            self._features = np.empty((self._num_texts, len(features)), np.float16)
        elif model[1:] != self._model[1:]:
            raise ModelNotFoundError(
                f"the examples were read by both {_shown(self._model)} and {_shown(model)}: teach "
                "on a queue whose workers are all alike"
            )
        self._features[text], self._is_read[text] = features, True
        if self._spans and text < self._set.num_examples:
            self._spans.receive(text, fields)
        for name in untaught:
            answer = result.row["answers"][name]
            if self._spans and name in self._set.spans:
                value = result.row["fields"][name]
                self._spans.receive_untaught(name, text, value, answer["confidence"])
                continue
            shares = answer["probabilities"]
            logits = np.log([[max(shares[n], 1e-300) for n in self._set.questions[name].labels]])
            self._untaught[name][text] = bounded_logits(logits)[0]

    def _check_size(self, width: int) -> None:
        """A label takes 2 bytes a feature, a question up to 8, and base64 a third more."""
        size = sum(2 * len(each.labels) + 8 for each in self._asked.values()) * width * 4 / 3
        if size > 0.95 * MAX_PAYLOAD_BYTES:
            raise ValidationError(
                f"on this model the heads would take {size / 2**20:.0f} MB, and a request holds "
                f"{MAX_PAYLOAD_BYTES // 2**20}: teach fewer questions or labels in one file",
                field="questions",
            )


def _accuracy(logits: Array, labels: Array) -> float:
    return float((logits.argmax(axis=1) == labels).mean())


def _shown(model: ModelIdentity) -> str:
    return f"{model.name} ({model.fingerprint}, {model.quantization or 'not quantized'})"
