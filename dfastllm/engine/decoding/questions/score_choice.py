"""A given answer, whose log-probability is wanted.

A causal model gives it in one pass. A masked model gives LLaDA's estimate: mask k of a block's n
tokens, with k spread evenly from 1 to n, and weigh their log-probabilities by n / k. Its mean is
that of the chain rule over all orders, which is a lower bound. With full attention the answer is
one block; otherwise each block is scored behind the earlier ones, as the model was trained.
"""

import math
from collections.abc import Generator, Iterator, Sequence
from itertools import combinations

import numpy as np

from dfastllm.api.outputs import CompletionOutput
from dfastllm.api.progress import Commit, StepRecord
from dfastllm.engine.decoding.choice import LOWEST_LOGPROB
from dfastllm.engine.decoding.questions.queries import MASKED, Query, QueryChoice, Read, Reading
from dfastllm.engine.decoding.spec import RequestSpec

_SHORT_BLOCK = 8  # its maskings come up again, in the samples and in greedy decoding
_Masking = tuple[int, ...]  # offsets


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
