"""Resuming the saved tokens of older releases. What a stream has shown must stay as it was.

Every release has written version 1 of the log, so its content has to tell which one began it.
"""

from collections.abc import Sequence
from dataclasses import replace

from dfastllm.api.defaults import labels_as_regex
from dfastllm.api.params import SamplingParams
from dfastllm.api.progress import StepRecord
from dfastllm.api.prompts import CleanPrompt, Span
from dfastllm.api.scores import ScoreParams
from dfastllm.engine.decoding.spec import RequestSpec
from dfastllm.engine.decoding.text.detokenizer import Stops

Log = Sequence[StepRecord]

# Opens the log of a request whose spelt special tokens release 0.1 would read otherwise. No request
# has this choice, so its clients skip the record, and its workers fail rather than go on wrongly.
_SPELLS_SPECIAL = StepRecord(128, (), "", ())


def log_header(spec: RequestSpec, prompt: CleanPrompt, cells: Sequence[Span] = ()) -> Log:
    """Return the records that a new log starts with."""
    if spec.score or spec.params.one_of or spec.params.questions:
        return ()
    is_spelt = spec.stops.marks or spec.model.tokenizer.quotes_special(prompt, spec.params, cells)
    return (_SPELLS_SPECIAL,) if is_spelt else ()


def without_header(log: Log) -> Log:
    """Return the records that describe steps."""
    return [record for record in log if record != _SPELLS_SPECIAL]


def resumed_params(params: SamplingParams | ScoreParams, log: Log) -> SamplingParams | ScoreParams:
    """Return the parameters under which a request's log was begun."""
    if not log or log[0].choice < 0 or isinstance(params, ScoreParams):
        return params
    # Only 0.1 saved the start of a label: as it was typed, on a canvas of `max_tokens`.
    params = labels_as_regex(params)
    return params.replace(allow_special_tokens=True) if _may_be_of_0_1(log) else params


def resumed_spec(spec: RequestSpec, log: Log) -> RequestSpec:
    """In 0.1, a stop string matched only text, even where it spelt a special token."""
    if not (_may_be_of_0_1(log) and (marks := set(spec.stops.marks.values()))):
        return spec
    return replace(spec, stops=Stops(list(filter(marks.isdisjoint, spec.stops.strings)), {}))


def resumed_choice_spec(spec: RequestSpec, log: Log) -> RequestSpec:
    """Return a spec under which one choice's log gives the text that it has already given."""
    if log and _shows_thought_as_text(spec, log):
        spec = replace(spec, thought=None)
    if log and _shows_every_space(spec, log):
        spec = replace(spec, respacer=None)
    return spec


def _may_be_of_0_1(log: Log) -> bool:
    """Without the header, either 0.1 began the log or both readings are the same."""
    return bool(log) and log[0].choice >= 0 and log[0] != _SPELLS_SPECIAL


def _shows_every_space(spec: RequestSpec, log: Log) -> bool:
    """Releases 0.1 and 0.2 put a space before every WordPiece word and sign."""
    if spec.respacer is None:
        return False
    table = spec.model.tokenizer.token_bytes
    tokens = [table[token] for record in log for token in record.token_ids]
    spelt = b"".join(filter(None, spec.respacer.spell_all(spec.respacer.prompt, tokens)))
    return not spelt.decode().startswith("".join(record.new_text for record in log))


def _shows_thought_as_text(spec: RequestSpec, log: Log) -> bool:
    """Release 0.1 did not keep a thought apart."""
    text = "".join(record.new_text for record in log)
    if not text or spec.thought is None or spec.thought.is_special:
        return False
    tokens = [token for record in log for token in record.token_ids]
    is_inside = spec.thought.is_open and spec.thought.close_id not in tokens
    tags = spec.model.family.thought
    return (
        is_inside
        or text.lstrip().startswith(tags.open)
        or (spec.thought.is_open and tags.close in text)
    )
