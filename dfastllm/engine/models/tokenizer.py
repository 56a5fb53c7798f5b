"""Prompts to token ids, and token ids to bytes."""

import inspect
import json
import re
import secrets
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import chain
from typing import Any

import numpy as np
import tokenizers
from tokenizers.models import WordLevel, WordPiece
from tokenizers.pre_tokenizers import Whitespace
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer, PreTrainedTokenizerFast, Qwen2Tokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from dfastllm.api.params import SamplingParams
from dfastllm.api.prompts import CleanPrompt, Message, Span, is_chat
from dfastllm.engine.models.catalog import Family
from dfastllm.engine.models.checkpoint import Checkpoint
from dfastllm.engine.models.tool_templates import (
    PROBE_CHAT,
    PROBE_TOOLS,
    ToolSyntax,
    map_texts,
    syntax_in,
    template_input,
    texts_in,
)
from dfastllm.errors import ModelLoadError, ValidationError, describe

_BYTE_OF_SYMBOL = {symbol: byte for byte, symbol in bytes_to_unicode().items()}
_DEFAULTS = SamplingParams()
_BYTE_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")

_NEVER = "(?!)"


class Tokenizer:
    """A checkpoint's tokenizer, loaded without remote code; or a made-up one of some size.

    It is safe to share between threads.
    """

    def __init__(self, source: Checkpoint | int, family: Family) -> None:
        self._family = family
        self._pretrained = (
            _numbered(source) if isinstance(source, int) else _load_pretrained(source)
        )
        self._backend = self._pretrained.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self.chat_template = self._pretrained.chat_template or family.chat_template
        arguments = inspect.signature(self._pretrained.apply_chat_template).parameters
        self._reserved = {*arguments, "messages", "conversations"}
        self._added = self._backend.get_added_tokens_decoder()
        self._roles = self._pretrained.special_tokens_map  # it is built anew each time
        self.size: int = max(self._backend.get_vocab().values()) + 1
        self.special_ids = frozenset(i for i, token in self._added.items() if token.special)
        bos = self.named("bos")
        if family.needs_bos and bos is not None:
            name = self._roles["bos_token"]
            self._backend.post_processor = TemplateProcessing([name, "$A"], None, [(name, bos)])
        self._adds_bos = self._encode("", add_special_tokens=True)[:1] == [bos]
        self.specials = SpecialTokens(self._backend, self.named("unk"))

    @property
    def has_chat_template(self) -> bool:
        """Whether it can take chat messages."""
        return bool(self.chat_template)

    @property
    def loses_spaces(self) -> bool:
        """Whether its tokens do not tell if a space stood beside a sign or an ideograph."""
        return isinstance(self._backend.model, WordPiece)

    @cached_property
    def tool_syntax(self) -> ToolSyntax | None:
        """How the chat template writes a tool call; None if it does not, in any way known here."""
        try:
            return syntax_in(self._render(PROBE_CHAT, _DEFAULTS, PROBE_TOOLS))
        except ValidationError:
            return None

    def find(self, text: str | None) -> int | None:
        """Return the id of the token with this text, if there is one."""
        return self._backend.token_to_id(text) if text else None

    def named(self, role: str) -> int | None:
        """Return the id of the "mask", "bos", "eos", "sep" or "unk" token, if there is one."""
        return self.find(self._roles.get(f"{role}_token"))

    def encode(self, text: str) -> list[int]:
        """Tokenize text, adding nothing."""
        return self._encode(text, add_special_tokens=False)

    def normalised(self, text: str) -> str:
        """Return text as the tokenizer reads it, perhaps in lower case."""
        normalizer = self._backend.normalizer
        return str(normalizer.normalize_str(text)) if normalizer else text

    def quotes_special(
        self, prompt: CleanPrompt, params: SamplingParams, cells: Sequence[Span] = ()
    ) -> bool:
        """Return whether a prompt spells a special token that must stay text."""
        if params.allow_special_tokens:
            return False
        if isinstance(prompt, str):
            return bool(cells) and self.specials.is_spelt_in(prompt, cells)
        if not is_chat(prompt):
            return False
        return self._is_spelt_in(template_input(prompt, params, lambda: self.tool_syntax))

    def encode_prompt(
        self, prompt: CleanPrompt, params: SamplingParams = _DEFAULTS, cells: Sequence[Span] = ()
    ) -> tuple[list[int], list[int]]:
        """Return a prompt's tokens, and those that close the sequence after the answer.

        `cells` are the parts of a plain prompt that are data.
        """
        if isinstance(prompt, str):
            encode: Callable[..., list[int]] = self._encode
            if self.quotes_special(prompt, params, cells):
                encode = partial(self.specials.encode, spans=cells)
            ids = encode(prompt, add_special_tokens=True)
            if self._adds_bos and ids[1:2] == ids[:1]:
                del ids[0]
        elif is_chat(prompt):
            return self._encode_chat(prompt, params), []
        else:
            ids = [token for token in prompt if isinstance(token, int)]
        separator = self.named("sep") if self._family.encoder else None
        if separator is None:
            return ids, []
        return (ids[:-1] if ids[-1:] == [separator] else ids), [separator]

    def offsets(
        self, prompt: str | list[Message], params: SamplingParams, cells: Sequence[Span] = ()
    ) -> np.ndarray:
        """Return the start and the end of `encode_prompt`'s tokens, neither of which ever falls.

        They count characters from the start of a plain prompt, or of a chat's last message.
        """
        if is_plain := isinstance(prompt, str):
            text, is_quoted = prompt, self.quotes_special(prompt, params, cells)
        else:
            text, is_quoted = self._chat_text(prompt, params)
        if is_quoted:
            text, offsets = self.specials.locate(text, cells, add_special_tokens=is_plain)
        else:
            [encoding] = self._backend.encode_batch([text], add_special_tokens=is_plain)
            offsets = np.array(encoding.offsets, int).reshape(-1, 2)
        if isinstance(prompt, str):
            if self._adds_bos and self._roles["bos_token"] in prompt:  # one may have been dropped
                offsets = offsets[-sum(map(len, self.encode_prompt(prompt, params, cells))) :]
        else:
            content = prompt[-1]["content"]
            if (start := text.rfind(content.strip())) < 0:  # many templates trim it
                message = "this model's chat template rewrites the text, so spans cannot be located"
                raise ValidationError(message, field="messages")
            offsets -= start - (len(content) - len(content.lstrip()))
        return np.maximum.accumulate(offsets)

    def end_of_turn(self) -> int | None:
        """Return the special token with which the chat template closes an answer."""
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "ANSWER"}]
        try:
            text = self._render(turns, SamplingParams(add_generation_prompt=False))
        except ValidationError:
            return None
        _, found, after = text.rpartition("ANSWER")
        ids = self.encode(after.lstrip()) if found else []
        return ids[0] if ids and ids[0] in self.special_ids else None

    @cached_property
    def token_bytes(self) -> list[bytes]:
        """What each token adds to a text; nothing for a special token.

        Text is built from these, so that detokenizing is linear, and so that a grammar checks
        the very bytes that the user gets.
        """
        decoder = self._backend.decoder
        decoder_kinds = json.dumps(json.loads(decoder.__getstate__())) if decoder else ""
        table = [b""] * self.size
        for symbols, token_id in self._backend.get_vocab().items():
            if token_id in self.special_ids:
                continue
            if "ByteLevel" in decoder_kinds:
                is_plain = token_id in self._added or not set(symbols) <= _BYTE_OF_SYMBOL.keys()
                data = symbols.encode() if is_plain else bytes(_BYTE_OF_SYMBOL[s] for s in symbols)
            elif "ByteFallback" in decoder_kinds and (match := _BYTE_FALLBACK.fullmatch(symbols)):
                data = bytes.fromhex(match[1])
            else:
                # Decoded behind another token: decoders trim the space before the first.
                data = (decoder.decode(["a", symbols])[1:] if decoder else f" {symbols}").encode()
            table[token_id] = data
        return table

    def spell(self, token_id: int) -> bytes:
        """Return one token's bytes, special or not."""
        if token_id in self.special_ids:
            return str(self._added[token_id].content).encode()
        return self.token_bytes[token_id]

    def _encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, the batch call lets go of the GIL, which the running batch needs.
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def _encode_chat(self, messages: list[Any], params: SamplingParams) -> list[int]:
        text, has_hidden = self._chat_text(messages, params)
        return self.specials.encode(text) if has_hidden else self.encode(text)

    def _chat_text(self, given: list[Any], params: SamplingParams) -> tuple[str, bool]:
        """Return it, and whether the spellings of special tokens are hidden in it."""
        messages, tools = chat = template_input(given, params, lambda: self.tool_syntax)
        if has_hidden := not params.allow_special_tokens and self._is_spelt_in(chat):
            messages, tools = (map_texts(self.specials.hide, part) for part in chat)
        text = self._render(messages, params, tools)
        bos = self._roles.get("bos_token", "") if self._family.needs_bos else ""
        return bos + text.removeprefix(bos), has_hidden  # a fine-tune's template may lack it

    def _is_spelt_in(self, value: Any) -> bool:
        return any(map(self.specials.is_spelt_in, texts_in(value)))

    def _render(
        self, messages: Sequence[Any], params: SamplingParams, tools: Sequence[Any] | None = None
    ) -> str:
        options, goes_on = params.chat_template_kwargs or {}, params.continue_final_message
        if not self.chat_template:
            raise ValidationError(
                "this model has no chat template: send the prompt as text, which at the gateway "
                "is /v1/completions",
                field="messages",
            )
        for name, value in options.items():
            # Switching off what a template lacks is harmless.
            is_known = not value or re.search(rf"\b{re.escape(name)}\b", str(self.chat_template))
            if not is_known or name in self._reserved:
                message = f"this model's chat template has no variable {name!r} that can be set"
                raise ValidationError(message, field="chat_template_kwargs")
        try:
            return str(
                self._pretrained.apply_chat_template(
                    list(messages),
                    tools=tools,
                    chat_template=None if self._pretrained.chat_template else self.chat_template,
                    add_generation_prompt=not goes_on and params.add_generation_prompt is not False,
                    continue_final_message=goes_on,
                    tokenize=False,
                    **{**self._family.template_options, **options},
                )
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise ValidationError(
                f"the chat template refused the messages ({describe(error)})", field="messages"
            ) from error


def has_tokenizer(checkpoint: Checkpoint) -> bool:
    """Return whether a checkpoint has a vocabulary."""
    names = ("tokenizer.json", "vocab.json", "vocab.txt")
    return any((checkpoint.folder / name).exists() for name in names)


def _numbered(size: int) -> Any:
    """Make up a tokenizer for random weights. Its words are the numbers, and the last is a mask."""
    backend = tokenizers.Tokenizer(WordLevel({str(n): n for n in range(size)}, unk_token="0"))
    backend.pre_tokenizer = Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=backend, mask_token=str(size - 1))


def _load_pretrained(checkpoint: Checkpoint) -> Any:
    folder = checkpoint.folder
    named_class = checkpoint.read_json("tokenizer_config.json").get("tokenizer_class")
    if named_class and (folder / "tokenizer.json").exists():
        return PreTrainedTokenizerFast.from_pretrained(folder)
    # Dream's tokenizer is remote code that does just what Qwen2's does.
    if named_class in ("DreamTokenizer", "Qwen2Tokenizer") and (folder / "vocab.json").exists():
        return Qwen2Tokenizer.from_pretrained(folder)
    # Older checkpoints leave their special tokens to the defaults of the model type's class.
    if has_tokenizer(checkpoint):
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    raise ModelLoadError(f"{checkpoint.name} has no tokenizer files: name some with --tokenizer")


class SpecialTokens:
    """Tells the special tokens that a template writes from those that a user's text only spells.

    The true ones are given secret names, which a copy of the tokenizer knows in place of the usual
    ones. So the text is still tokenized whole: cut in pieces, it could gain or lose spaces.
    """

    def __init__(self, backend: tokenizers.Tokenizer, unknown_id: int | None) -> None:
        self._backend, self._unknown_id = backend, unknown_id
        added = backend.get_added_tokens_decoder()
        self._tokens = {i: token for i, token in added.items() if token.special}
        self.id_of: dict[str, int] = {token.content: i for i, token in self._tokens.items()}
        longest_first = sorted(self.id_of, key=len, reverse=True)
        self._spelling = re.compile("|".join(map(re.escape, longest_first)) or _NEVER)
        self._secret = secrets.token_hex(16)
        self._hidden = re.compile(rf"{self._secret}h(\d+);", re.IGNORECASE)  # as after `| upper`
        self._aliases = re.compile(rf"{self._secret}t(\d+);")
        # Such a token has other spellings too, as in upper case.
        self._is_loose = bool(backend.normalizer) and any(
            token.normalized for token in self._tokens.values()
        )

    def is_spelt_in(self, text: str, spans: Sequence[Span] | None = None) -> bool:
        """Return whether a text, or any of these parts of it, may spell a special token."""
        spans = [(0, len(text))] if spans is None else spans
        if any(_touches(match, spans) for match in self._spelling.finditer(text)):
            return True
        parts = [text[start:end] for start, end in spans] if self._is_loose else []
        encodings = (
            self._backend.encode_batch_fast(parts, add_special_tokens=False) if parts else []
        )
        return any(not self._tokens.keys().isdisjoint(each.ids) for each in encodings)

    def replace(self, text: str, stand_in: Callable[[int], str]) -> str:
        """Return a text with a stand-in, made from its id, for each special token."""
        return self._spelling.sub(lambda match: stand_in(self.id_of[match[0]]), text)

    def hide(self, text: str) -> str:
        """Return a text that can go through a chat template, and that `encode` reads as text."""
        return self.replace(text, lambda token_id: f"{self._secret}h{token_id};")

    def encode(
        self, text: str, spans: Sequence[Span] = (), *, add_special_tokens: bool = False
    ) -> list[int]:
        """Tokenize. What is hidden, or touches one of `spans`, is never a special token."""
        texts, (backend, _) = [self._with_aliases(text, spans)], self._aliased
        [encoding] = backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        return list(chain.from_iterable(self._true_ids(encoding)))

    def locate(
        self, text: str, spans: Sequence[Span] = (), *, add_special_tokens: bool = False
    ) -> tuple[str, np.ndarray]:
        """Return the text with nothing hidden, and the offsets in it of `encode`'s tokens."""
        text, (backend, _) = self._with_aliases(text, spans), self._aliased
        [encoding] = backend.encode_batch([text], add_special_tokens=add_special_tokens)
        counts = list(map(len, self._true_ids(encoding)))
        offsets = np.array(encoding.offsets, int).reshape(-1, 2).repeat(counts, axis=0)
        aliases = list(self._aliases.finditer(text))
        added = np.cumsum([0, *(len(each[0]) - len(self._content(each)) for each in aliases)])
        offsets -= added[np.searchsorted([each.end() for each in aliases], offsets, "right")]
        return self._aliases.sub(self._content, text), offsets

    def _with_aliases(self, text: str, spans: Sequence[Span]) -> str:
        text = self._spelling.sub(
            lambda match: match[0] if _touches(match, spans) else self._alias(self.id_of[match[0]]),
            text,
        )
        return self._hidden.sub(self._content, text)

    def _content(self, match: re.Match[str]) -> str:
        return str(self._tokens[int(match[1])].content)

    def _true_ids(self, encoding: tokenizers.Encoding) -> Iterator[list[int]]:
        """Yield the tokens that each of the copy's tokens stands for."""
        _, true_id = self._aliased
        for token_id, is_frame in zip(encoding.ids, encoding.special_tokens_mask, strict=True):
            if token_id in self._tokens and not is_frame and token_id != self._unknown_id:
                yield self._letters(token_id)
            else:
                yield [true_id.get(token_id, token_id)]

    def _alias(self, token_id: int) -> str:
        return f"{self._secret}t{token_id};"

    @cached_property
    def _aliased(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        backend = tokenizers.Tokenizer.from_str(self._backend.to_str())
        backend.encode_special_tokens = True
        backend.add_tokens(
            [
                tokenizers.AddedToken(
                    self._alias(i), lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
                )
                for i, token in self._tokens.items()
            ]
        )
        alias_ids = {token.content: i for i, token in backend.get_added_tokens_decoder().items()}
        return backend, {alias_ids[self._alias(i)]: i for i in self._tokens}

    def _letters(self, token_id: int) -> list[int]:
        """Spell out a special token that is also an ordinary word of the vocabulary."""
        content = self._tokens[token_id].content
        found = map(self._backend.token_to_id, content)
        ids = [each for each in found if each is not None and each not in self._tokens]
        if len(ids) < len(content):
            raise ValidationError(
                f"this model can read {content!r} only as a special token: take it out of the "
                "text, or set allow_special_tokens",
                field="prompt",
            )
        return ids


def _touches(match: re.Match[str], spans: Sequence[Span]) -> bool:
    return any(max(start, match.start()) < min(end, match.end()) for start, end in spans)
