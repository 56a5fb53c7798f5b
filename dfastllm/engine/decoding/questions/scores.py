"""Scoring a given text: a continuation, or the prompt itself.

A causal model gives it in one pass. A masked model gives LLaDA's estimate: mask k of a block's n
tokens, with k spread evenly from 1 to n, and weigh their log-probabilities by n / k. Its mean is
that of the chain rule over all orders, which is a lower bound. With full attention the answer is
one block; otherwise each block is scored behind the earlier ones, as the model was trained.
"""

import math
import re
import reprlib
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from itertools import combinations, takewhile

import numpy as np

from dfastllm.api.outputs import CompletionOutput
from dfastllm.api.params import SamplingParams
from dfastllm.api.progress import Commit, StepRecord
from dfastllm.api.prompts import CleanPrompt
from dfastllm.api.scores import ScoreParams
from dfastllm.api.validation import invalid
from dfastllm.engine.decoding.canvas import Canvas
from dfastllm.engine.decoding.choice import LOWEST_LOGPROB
from dfastllm.engine.decoding.questions.queries import MASKED, Query, QueryChoice, Read, Reading
from dfastllm.engine.decoding.spec import RequestSpec
from dfastllm.engine.decoding.text.detokenizer import Stops
from dfastllm.engine.kernels.sampling import seed_for_prompt
from dfastllm.engine.models.model import Model
from dfastllm.engine.tokenizing import NO_TOKEN, PromptEncoder, Speller
from dfastllm.errors import ValidationError

_SHORT_BLOCK = 8  # its maskings come up again, in the samples and in greedy decoding
_IN_A_WORD = re.compile(rb"[\w\x80-\xff]")
_Masking = tuple[int, ...]  # offsets


def score_spec(
    model: Model, encoder: PromptEncoder, speller: Speller, prompt: CleanPrompt, asked: ScoreParams
) -> RequestSpec:
    """Check and tokenize what is to be scored."""
    if asked.echo is not None:
        return _echo_spec(model, encoder, prompt, asked.echo)
    return _continuation_spec(model, encoder, speller, prompt, asked)


def _echo_spec(
    model: Model, encoder: PromptEncoder, prompt: CleanPrompt, num_top: int
) -> RequestSpec:
    family = model.family
    if not family.geometry.has_causal_mode:
        raise ValidationError(
            f"echo with logprobs needs a causal model, and {family.name} has no exact "
            "probability for each token of a prompt: leave out echo or logprobs",
            field="echo",
        )
    encoder.refuse_huge_text(prompt)
    (first, *rest), _ = encoder.encode(prompt, SamplingParams())
    encoder.check_ids("prompt", [first, *rest], model.tokenizer.size)
    spec = _common_spec(model, [first], [], max(1, len(rest)), num_top)
    return replace(spec, score=(rest, 1), echoes=True)


def _continuation_spec(
    model: Model, encoder: PromptEncoder, speller: Speller, prompt: CleanPrompt, asked: ScoreParams
) -> RequestSpec:
    family, text = model.family, asked.continuation or ""
    if not model.noise.has_mask:
        message = f"{family.name} cannot score a text: it has no masks, and no causal mode"
        raise ValidationError(message, field="continuations")
    if asked.block_length and not family.geometry.scores_in_blocks:
        message = "block_length needs a block-causal model: this one scores a text whole"
        raise ValidationError(message, field="block_length", value=asked.block_length)
    is_bounded = isinstance(text, str) and asked.window is None
    encoder.refuse_huge_text(prompt, text if is_bounded else None)
    if isinstance(prompt, str) and isinstance(text, str):
        prompt, text = prompt.rstrip(" "), prompt[len(prompt.rstrip(" ")) :] + text
    framing = SamplingParams(continue_final_message=asked.continue_final_message)
    prompt_ids, tail_ids = encoder.encode(prompt, framing, may_be_empty=True)
    token_ids = model.tokenizer.encode(text) if isinstance(text, str) else text
    if isinstance(text, str) and (joined := _joined(prompt, text, asked)):
        # Tokenized together where that leaves the prompt's tokens alone, as lm-eval does.
        whole, _ = model.tokenizer.encode_prompt(joined, framing)
        if whole[: len(prompt_ids)] == prompt_ids:
            token_ids = whole[len(prompt_ids) :]
        elif not text[:1].isspace():
            token_ids = _within_a_word(speller, token_ids, text)
    if isinstance(text, str) and model.tokenizer.named("unk") in token_ids:
        _refuse_unknown(model, text)
    if not token_ids:
        raise invalid("continuations", text, "must each have a token")
    encoder.check_ids("continuations", token_ids, model.tokenizer.size)
    if asked.window is not None:
        prompt_ids, token_ids = _window(model, prompt_ids, token_ids, tail_ids, asked)
    spec = _common_spec(model, prompt_ids, tail_ids, len(token_ids), 0, asked.block_length)
    seed = seed_for_prompt(asked.seed, prompt_ids)
    params = spec.params.replace(cache_salt=asked.cache_salt)
    return replace(spec, params=params, seed=seed, score=(token_ids, asked.samples))


def _joined(prompt: CleanPrompt, text: str, asked: ScoreParams) -> CleanPrompt | None:
    """Return a prompt with the text at its end, if the text goes on from its last word."""
    if isinstance(prompt, str):
        return prompt and prompt + text
    *earlier, last = prompt
    if not (asked.continue_final_message and isinstance(last, dict)):
        return None
    return [
        *(m for m in earlier if isinstance(m, dict)),
        last | {"content": last["content"] + text},
    ]


def _within_a_word(speller: Speller, token_ids: list[int], text: str) -> list[int]:
    """Spell a text's first word without the space that some tokenizers put before any text."""
    pieces = (speller.bytes_of([token]) for token in token_ids)
    if not (first := next(pieces, b"")).startswith(b" "):
        return token_ids
    rest = list(takewhile(_IN_A_WORD.match, pieces))
    word = b"".join([first[1:], *rest])
    if speller.bytes_of(spelt := speller.exact(word)) != word:
        message = f"{NO_TOKEN} {reprlib.repr(text)} inside a word: start it with a whole word"
        message = f"continuations cannot be scored: {message}"
        raise ValidationError(message, field="continuations", value=text)
    return spelt + token_ids[1 + len(rest) :]


def _window(
    model: Model,
    prompt_ids: list[int],
    token_ids: list[int],
    tail_ids: list[int],
    asked: ScoreParams,
) -> tuple[list[int], list[int]]:
    """Return a window's prompt and tokens. Like lm-eval's, they fill the context.

    So each token is predicted once, and the last window has what it can of the one before.
    """
    assert asked.window is not None
    room = model.context_length - len(tail_ids)
    if model.family.geometry.has_fixed_grid:
        spec = _common_spec(model, prompt_ids, tail_ids, 1, 0, asked.block_length)
        room -= room % spec.decoding.block_length
    opening = prompt_ids[:1] if tail_ids else []  # an encoder's text is always between two tokens
    size = max(1, room - len(opening) - len(prompt_ids))
    start = len(prompt_ids) + asked.window * size
    whole = prompt_ids + token_ids
    if start >= len(whole):
        raise invalid("window", asked.window, "must not be behind the continuation's end")
    end = min(start + size, len(whole))
    first = max(len(opening), end - room + len(opening))
    return opening + whole[first:start], whole[start:end]


def _refuse_unknown(model: Model, text: str) -> None:
    """All that a vocabulary lacks is one token, so such texts would all get the same score."""
    unknown, encode = model.tokenizer.named("unk"), model.tokenizer.encode
    for part in (*dict.fromkeys(text), *text.split()):
        if unknown in encode(part) and not model.tokenizer.specials.is_spelt_in(part):
            message = f"continuations cannot be scored: {NO_TOKEN} {reprlib.repr(part)}"
            raise ValidationError(message, field="continuations", value=text)


def _common_spec(
    model: Model,
    prompt_ids: list[int],
    tail_ids: list[int],
    length: int,
    num_top: int,
    block_length: int | None = None,
) -> RequestSpec:
    """Return what scores and echoes have in common."""
    params = SamplingParams(
        max_tokens=min(length, model.context_length),
        temperature=0,
        logprobs=num_top,
        mode="standard",
        block_length=1 if model.family.geometry.shifts_first else block_length,
    )
    model.check_block_length(params.block_length)
    decoding = model.noise.resolve(params, model)
    decoding = replace(decoding, edit_threshold=None)
    return RequestSpec(
        model=model,
        params=params,
        decoding=decoding,
        canvas=Canvas(model, decoding, prompt_ids, tail_ids, length, min_tokens=length),
        seed=0,
        stop_ids=frozenset(),
        stops=Stops((), {}),
    )


class ScoreChoice(QueryChoice):
    """See `QueryChoice`. Its output is what `read_score` reads.

    A causal model's pass commits the whole text. Any other pass commits one summary: the offset of
    the surest prediction, its token, and the sum of the masked tokens' log-probabilities.
    """

    def __init__(self, spec: RequestSpec, index: int, log: Sequence[StepRecord] = ()) -> None:
        super().__init__(spec, index)
        assert spec.score is not None
        self._tokens, self._samples = spec.score
        self._is_exact = spec.model.family.geometry.has_causal_mode
        # With masks, a block's first token stands for all of it.
        self._commits = [Commit(offset, token, 0.0) for offset, token in enumerate(self._tokens)]
        self._asking = self._ask()
        self._asked: tuple[range, _Masking] | None = next(self._asking)
        for record in log:
            self._take(record.commits)
        self.passes, self.query = len(log), self._next_query()
        if self.query is None:
            self.finish("stop")

    def apply(self, commits: Sequence[Commit], num_final: int, ending: int) -> StepRecord:
        """See `Choice`."""
        if self.query is None:
            self.finish("stop")
        return StepRecord(self.index, tuple(commits), "", ())

    def output(self) -> CompletionOutput:
        """See `Choice`."""
        commits = self._commits
        if self.spec.echoes:
            commits = [Commit(-1, self.spec.canvas.prompt_ids[0], 0.0), *commits]
        commits = commits if self.finish_reason == "stop" else []
        spell = self.spec.model.tokenizer.spell
        text = b"".join(spell(commit.token_id) for commit in commits).decode(errors="replace")
        return self._output_of(text, commits, [self.passes] * len(commits))

    def _next_query(self) -> Query | None:
        if self._asked is None:
            return None
        if not self._tokens:  # the echo of one token; but a request needs one pass
            return Query([0], [Read(0)])
        block, masking = self._asked
        tokens = list(self._tokens[: block.stop])
        for offset in () if self._is_exact else masking:
            tokens[offset] = MASKED
        return Query(tokens, [Read(offset, [self._tokens[offset]]) for offset in masking])

    def _decide(self, readings: Sequence[Reading]) -> list[Commit]:
        assert self._asked is not None
        read = dict(zip(self._asked[1], readings, strict=False))
        logprobs = {o: max(float(each.values[0, 0]), LOWEST_LOGPROB) for o, each in read.items()}
        if not self._is_exact:
            surest = max(read, key=lambda offset: read[offset].confidence)
            top = self._likelier(surest, read[surest])
            commits = [Commit(surest, read[surest].token_id, math.fsum(logprobs.values()), top)]
        else:
            commits = []
            for offset, each in read.items():
                top = each.top if self.spec.echoes else self._likelier(offset, each)
                commits.append(Commit(offset, self._tokens[offset], logprobs[offset], top))
        self._take(commits)
        self.query = self._next_query()
        return commits

    def _likelier(self, offset: int, reading: Reading) -> tuple[tuple[int, float], ...]:
        is_right = reading.token_id == self._tokens[offset]
        return () if is_right else ((reading.token_id, reading.logprob),)

    def _take(self, commits: Sequence[Commit]) -> None:
        try:
            self._asked = self._asking.send(commits)
        except StopIteration:
            self._asked = None

    def _ask(self) -> Generator[tuple[range, _Masking], Sequence[Commit]]:
        """Yield the block and the offsets of each pass, and take its commits."""
        start, length, is_greedy = 0, len(self._tokens), True
        if self._is_exact:
            self._commits = list((yield range(length), tuple(range(length))))
            return
        while start < length:
            block, total = range(start, min(self._block_end(start), length)), 0.0
            known: dict[_Masking, Sequence[Commit]] = {}
            for masking, weight in self._maskings(block):
                [summary] = known.get(masking) or (yield block, masking)
                total += weight * summary.logprob
                if len(block) <= _SHORT_BLOCK or len(masking) == len(block):
                    known[masking] = [summary]
            masking, likelier = tuple(block), self._commits[start].top
            while masking and is_greedy:
                [summary] = known.get(masking) or (yield block, masking)
                likelier, is_greedy = summary.top, not summary.top
                masking = tuple(offset for offset in masking if offset != summary.offset)
            self._commits[start] = Commit(start, self._tokens[start], total, likelier)
            start = block.stop

    def _maskings(self, block: range) -> Iterator[tuple[_Masking, float]]:
        """Yield maskings with their weights: every one, if they are no more than the samples."""
        size, samples = len(block), self._samples
        if 2**size - 1 <= samples:
            for count in range(1, size + 1):
                weight = 1 / (count * math.comb(size, count))
                yield from ((masking, weight) for masking in combinations(block, count))
            return
        random = np.random.default_rng([self.key, block.start])
        for share in (np.arange(samples) + random.random()) / samples:
            chosen = random.permutation(block)[: 1 + int(share * size)]
            yield tuple(sorted(chosen.tolist())), size / len(chosen) / samples
