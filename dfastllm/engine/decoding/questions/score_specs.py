"""Preparing a request that scores a given text: a continuation, or the prompt itself."""

import reprlib
from dataclasses import replace

from dfastllm.api.params import SamplingParams
from dfastllm.api.prompts import CleanPrompt
from dfastllm.api.scores import ScoreParams
from dfastllm.api.validation import invalid
from dfastllm.engine.decoding.canvas import Canvas
from dfastllm.engine.decoding.spec import RequestSpec
from dfastllm.engine.decoding.text.detokenizer import Stops
from dfastllm.engine.decoding.text.matchers import NO_TOKEN
from dfastllm.engine.models.model import Model
from dfastllm.engine.prompt_encoder import PromptEncoder
from dfastllm.engine.runner.draws import seed_for_prompt
from dfastllm.errors import ValidationError


def score_spec(
    model: Model, encoder: PromptEncoder, prompt: CleanPrompt, asked: ScoreParams
) -> RequestSpec:
    """Check and tokenize what is to be scored."""
    if asked.echo is not None:
        return _echo_spec(model, encoder, prompt, asked.echo)
    return _continuation_spec(model, encoder, prompt, asked)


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
    model: Model, encoder: PromptEncoder, prompt: CleanPrompt, asked: ScoreParams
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
