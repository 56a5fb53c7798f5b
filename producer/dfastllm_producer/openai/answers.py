"""The bodies of whole answers: completions, scores, models and lists."""

import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple

from dfastllm.api.forms import spaced, wants_space_after
from dfastllm.api.outputs import (
    CompletionOutput,
    RequestOutput,
    TokenLogprob,
    ToolCall,
    optional_fields,
)
from dfastllm.api.scores import read_score
from dfastllm.errors import DFastLLMError
from dfastllm_producer.openai.decisions import decision_body
from dfastllm_producer.openai.errors import BATCH_CANCELLED, line_error
from dfastllm_producer.openai.responses import ResponseObject
from dfastllm_producer.openai.schemas import CHAT_URL, DECISIONS_URL, RESPONSES_URL
from dfastllm_producer.openai.tokens import PromptTokens, Usage, logprobs_body

_IN_THE_MESSAGE = ("reasoning", "tool_calls")


class AnswerHead(NamedTuple):
    """What an answer says before any text. `repeated` is what it repeats of the request."""

    url: str
    id: str
    model: str
    created: int
    repeated: Mapping[str, Any]

    def fields(self, *, is_chunk: bool = False) -> dict[str, Any]:
        """Return the fields with which a completion, or a chunk of one, begins."""
        is_chat = self.url == CHAT_URL
        chat_object = "chat.completion.chunk" if is_chunk else "chat.completion"
        return {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{self.id}",
            "object": chat_object if is_chat else "text_completion",
            "created": self.created,
            "model": self.model,
        }

    def response(self) -> ResponseObject:
        """Return the same for /v1/responses."""
        return ResponseObject(self.id, self.model, self.created, self.repeated)


class PromptChoices(NamedTuple):
    """One prompt's part of an answer."""

    prompt_tokens: PromptTokens
    choices: Iterable[CompletionOutput]


def lazy_body(head: AnswerHead, prompts: Iterable[PromptChoices]) -> dict[str, Any]:
    """Return a body whose `choices` are made as they are read, and only then counted in `usage`.

    So a huge answer is never held as objects all at once.
    """
    if head.url == RESPONSES_URL:
        [(prompt_tokens, [choice])] = prompts
        return head.response().ended(prompt_tokens, choice)
    if head.url == DECISIONS_URL:
        [(prompt_tokens, [choice])] = prompts
        return decision_body(head.model, head.repeated, prompt_tokens, choice)
    usage, indexes = Usage(), count()

    def choices() -> Iterator[dict[str, Any]]:
        for prompt in prompts:
            usage.add_prompt(prompt.prompt_tokens)
            yield from map(partial(_choice_body, head.url, usage), prompt.choices, indexes)

    return head.fields() | {"choices": choices(), "usage": usage}


def response_body(
    url: str,
    response_id: str,
    model: str,
    prompt_tokens: PromptTokens,
    choices: Sequence[CompletionOutput],
    repeated: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Return the answer to a batch's line. `answer_shape` gives `url` and `repeated`."""
    head = AnswerHead(url, response_id, model, int(time.time()), repeated or {})
    if "prompt" in head.repeated:
        prompt, adds_space = echo_of(head.repeated["prompt"]), "adds_space" in head.repeated
        choices = [with_prompt(prompt, choice, adds_space=adds_space) for choice in choices]
    body = lazy_body(head, [PromptChoices(prompt_tokens, choices)])
    return body | {"choices": list(body["choices"])} if "choices" in body else body


def batch_line(
    custom_id: Any, line_id: str, outcome: dict[str, Any] | DFastLLMError | None
) -> dict[str, Any]:
    """Return a line of a batch's output, for a response body, an error, or None if cancelled."""
    line = {"id": f"batch_req_{line_id}", "custom_id": custom_id, "response": None, "error": None}
    if outcome is None:
        return line | {"error": BATCH_CANCELLED}
    if isinstance(outcome, DFastLLMError):
        error = line_error(outcome)
        status, body = error.status, error.body
    else:
        status, body = 200, outcome
    return line | {
        "response": {"status_code": status, "request_id": f"req_{line_id}", "body": body}
    }


def scores_body(head: AnswerHead, outputs: Iterable[RequestOutput]) -> dict[str, Any]:
    """Return the answer to /v1/score."""
    usage = Usage()
    data: list[dict[str, Any]] = []
    for output in outputs:
        score = read_score(output)
        usage.add_prompt(PromptTokens.of(output))
        usage.add_completion(score.num_tokens)
        data.append({"index": len(data), "object": "score", **asdict(score)})
    names = {"id": f"score-{head.id}", "object": "list"}
    return head.fields() | names | {"data": data, "usage": usage}


def ending_fields(url: str, choice: CompletionOutput) -> dict[str, Any]:
    """Return what a choice has besides its text, which a stream sends last."""
    # OpenAI has no word for an abort; "length" is the one that says the text is cut.
    reason = "tool_calls" if choice.tool_calls else "stop"
    return {
        "logprobs": logprobs_body(url, choice.logprobs),
        "finish_reason": reason if choice.finish_reason == "stop" else "length",
        **{n: value for n, value in optional_fields(choice).items() if n not in _IN_THE_MESSAGE},
    }


def tool_call_body(call: ToolCall) -> dict[str, Any]:
    """Return a call as a chat's message has it."""
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def model_body(name: str, created: int, workers: int) -> dict[str, Any]:
    """Return a model. `workers` is our addition."""
    body = {"id": name, "object": "model", "created": created, "owned_by": "dfastllm"}
    return body | {"workers": workers}


def list_body(items: Sequence[dict[str, Any]], *, has_more: bool = False) -> dict[str, Any]:
    """Return a page of models, files or batches."""
    first_id, last_id = (items[0]["id"], items[-1]["id"]) if items else (None, None)
    ends = {"first_id": first_id, "last_id": last_id, "has_more": has_more}
    return {"object": "list", "data": items, **ends}


def _choice_body(url: str, usage: Usage, choice: CompletionOutput, index: int) -> dict[str, Any]:
    usage.add_completion(len(choice.token_ids))
    thought = {"reasoning": choice.reasoning} if choice.reasoning else {}
    if url != CHAT_URL:
        return {"index": index, "text": choice.text, **thought, **ending_fields(url, choice)}
    message: dict[str, Any] = {"role": "assistant", "content": choice.text, "refusal": None}
    if choice.tool_calls:
        calls = list(map(tool_call_body, choice.tool_calls))
        message |= {"content": choice.text or None, "tool_calls": calls}
    return {"index": index, "message": message | thought, **ending_fields(url, choice)}


def echo_of(text: str, entries: Sequence[TokenLogprob] | None = None) -> CompletionOutput:
    """Return a prompt as a choice that generated nothing. Its first token has no probability."""
    logprobs = [replace(entries[0], logprob=math.nan), *entries[1:]] if entries else None
    return CompletionOutput(0, text, [], 0.0, logprobs, "length")


def with_prompt(
    prompt: CompletionOutput, choice: CompletionOutput, *, adds_space: bool
) -> CompletionOutput:
    """Return a choice with its prompt in front."""
    logprobs = prompt.logprobs + (choice.logprobs or []) if prompt.logprobs else choice.logprobs
    text = spaced(choice.text, adds_space and wants_space_after(prompt.text))
    return replace(choice, text=prompt.text + text, logprobs=logprobs)
