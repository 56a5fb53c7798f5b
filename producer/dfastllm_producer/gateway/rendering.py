"""From what a call's requests return to its answer: one body, or a stream of events."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain, count
from typing import Any

from dfastllm.api.chunks import ChunkAssembler, Delta
from dfastllm.api.outputs import CompletionOutput, RequestOutput
from dfastllm.broker.lazy_output import LazyOutput
from dfastllm_producer.gateway import systemone
from dfastllm_producer.gateway.bodies import event_text
from dfastllm_producer.gateway.encoding import LARGE_BYTES, encode, encode_in_slices
from dfastllm_producer.openai.answers import AnswerHead, PromptChoices, lazy_body, scores_body
from dfastllm_producer.openai.completion_request import CompletionRequest
from dfastllm_producer.openai.echo import Echo, behind, echo_of
from dfastllm_producer.openai.schemas import RESPONSES_URL, SCORE_URL, SYSTEMONE_URL, StreamOptions
from dfastllm_producer.openai.streams import CompletionStream, Event, ResponseStream
from dfastllm_producer.openai.usage import PromptTokens


def whole_body(
    completion: CompletionRequest, head: AnswerHead, outputs: Mapping[int, LazyOutput]
) -> dict[str, Any]:
    """Return the answer to a call that is not streamed. Choices are decoded as they are read."""
    if completion.url == SCORE_URL:
        return scores_body(head, (outputs[number].whole() for number in range(len(outputs))))
    if completion.url == SYSTEMONE_URL:
        prompt_tokens, [choice] = _choices(outputs[0])
        return systemone.answer_body(head, prompt_tokens, choice)
    if echo := completion.echo:
        echoed = partial(_echoed_choices, completion, echo, outputs)
        return lazy_body(head, map(echoed, range(len(echo.prompts))))
    return lazy_body(head, (_choices(outputs[number]) for number in range(len(outputs))))


def _choices(encoded: LazyOutput) -> PromptChoices:
    output, choices = encoded.split()
    return PromptChoices(PromptTokens.of(output), choices)


def _echoed_choices(
    completion: CompletionRequest, echo: Echo, outputs: Mapping[int, LazyOutput], number: int
) -> PromptChoices:
    # Decoded anew for each choice, so that a reader who stops between two holds none of it.
    prompts = (_prompt(echo, outputs, number) for _ in range(completion.n))
    prompt_tokens, choices = _choices(outputs[number])
    if not completion.num_generated:
        return PromptChoices(prompt_tokens, prompts)
    join = partial(behind, adds_space=echo.adds_space)
    return PromptChoices(prompt_tokens, map(join, prompts, choices))


def _prompt(echo: Echo, outputs: Mapping[int, LazyOutput], number: int) -> CompletionOutput:
    given = echo.prompts[number]
    if echo.first_request is None:
        return echo_of(str(given))
    [read] = outputs[echo.first_request + number].whole().outputs
    text = given if isinstance(given, str) else read.text
    return echo_of(text, read.logprobs if echo.wants_logprobs else None)


class StreamedAnswer:
    """Turns a call's updates into the text of its events. No piece holds more than one choice."""

    def __init__(self, completion: CompletionRequest, head: AnswerHead, prompt_tokens: int) -> None:
        self._completion, self._assembler = completion, ChunkAssembler()
        options = completion.options.stream_options or StreamOptions()
        self._stream = (
            ResponseStream(head)
            if completion.url == RESPONSES_URL
            else CompletionStream(head, options, prompt_tokens)
        )

    def opening(self, outputs: Mapping[int, LazyOutput]) -> Iterator[str]:
        """Yield what comes before any generated text. `outputs` has those that `echo` needs."""
        completion, stream = self._completion, self._stream
        yield _text(stream.opening(completion.n), encode)
        if (echo := completion.echo) and isinstance(stream, CompletionStream):
            for index in range(len(echo.prompts) * completion.n):
                prompt = _prompt(echo, outputs, index // completion.n)
                yield _text(
                    [stream.echo(index, prompt, adds_space=echo.adds_space)], encode_in_slices
                )

    def pieces(self, number: int, update: Delta | LazyOutput) -> Iterator[str]:
        """Yield what a request's delta or output adds. A delta's index counts over all prompts."""
        completion = self._completion
        if isinstance(update, Delta):
            yield _text(self._stream.update(self._assembler.add("", update)), encode)
            return
        output, choices = update.split()
        if not completion.num_generated:
            choices = (replace(echo_of(""), index=index) for index in range(completion.n))
        elif number >= completion.num_generated:
            return
        encoder = encode_in_slices if update.size > LARGE_BYTES else encode
        ending = partial(self._ending, output, encoder)
        yield from map(ending, choices, count(number * completion.n))

    def closing(self) -> bytes:
        """Return the end of a stream that is whole."""
        return _text(self._stream.closing(), encode).encode() + self._stream.ending_mark

    def failure(self, body: dict[str, Any]) -> bytes:
        """Return the end of one that fails with this error."""
        return event_text(self._stream.failure(body)).encode()

    def _ending(
        self,
        output: RequestOutput,
        encoder: Callable[[Any], str],
        choice: CompletionOutput,
        index: int,
    ) -> str:
        alone = replace(output, outputs=[replace(choice, index=index)])
        unsent = chain.from_iterable(map(self._stream.update, self._assembler.close("", alone)))
        last = self._stream.ending(index, PromptTokens.of(output), choice)
        return _text(chain(unsent, last), encoder)


def _text(events: Iterable[Event], encoder: Callable[[Any], str]) -> str:
    return "".join(event_text(each, encoder) for each in events)
