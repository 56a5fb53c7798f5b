"""From commits to text, stop strings, chunks and logs. No pass waits for any of it."""

import time

from dfastllm.api.chunks import Delta
from dfastllm.engine.decoding.choice import Choice, as_generation_error
from dfastllm.engine.decoding.denoiser import Commits
from dfastllm.engine.request import Request, Update


class OutputProcessor:
    """Holds each pass's commits until there is time for them.

    Attributes:
        tokens_generated: Tokens whose text has been released.
    """

    def __init__(self) -> None:
        self.tokens_generated = 0
        self._steps: list[tuple[Commits, dict[int, Choice], dict[int, Request], bool]] = []

    def add(
        self, steps: list[Commits], choices: dict[int, Choice], requests: dict[int, Request]
    ) -> None:
        """Queue a pass's steps, with the choice and the request that each row belongs to now."""
        choices, requests = choices.copy(), requests.copy()
        self._steps += [(step, choices, requests, step is steps[0]) for step in steps]

    def process(self, updates: dict[Request, Update]) -> dict[Choice, Request]:
        """Add to the update of each request that has advanced. Return the choices that ended."""
        ended: dict[Choice, Request] = {}
        steps, self._steps, now = self._steps, [], time.monotonic()
        for step, choices, requests, is_new_pass in steps:
            start = step.state["answer_start"]
            columns = step.state["final_end"] - start, step.state["block_end"] - start
            for row, commits, num_final, block_end, ending in zip(
                step.rows.tolist(),
                step.each,
                *(column.tolist() for column in (*columns, step.state["ending"])),
                strict=True,
            ):
                choice, request = choices[row], requests[row]
                if choice.finish_reason or choice.error:  # it went on for a step past its end
                    continue
                update = updates.get(request) or _update_of(request, updates, now)
                choice.passes += is_new_pass
                try:
                    record = choice.apply(commits, num_final, ending)
                    self.tokens_generated += len(record.token_ids)
                    request.progress += record.num_kept
                    if request.parts:
                        update.records += request.parts.records(choice, record)
                    else:
                        update.records.append(record)
                        guesses = step.previews.get(row) if request.stream else None
                        if request.stream and (delta := choice.delta(record, block_end, guesses)):
                            update.deltas.append(_with_prompt_tokens(delta, request))
                except Exception as error:
                    choice.error = as_generation_error(error)
                if choice.finish_reason or choice.error:
                    ended[choice] = request
        return ended


def _with_prompt_tokens(delta: Delta, request: Request) -> Delta:
    if not request.has_streamed:
        canvas, request.has_streamed = request.spec.canvas, True
        delta.prompt_tokens = len(canvas.prompt_ids) - canvas.thought_prefix_length
    return delta


def _update_of(request: Request, updates: dict[Request, Update], now: float) -> Update:
    request.first_commit_at = request.first_commit_at or now
    return updates.setdefault(request, Update(request, [], []))
