"""A request, checked and resolved for one model."""

from collections.abc import Sequence
from dataclasses import dataclass

from dfastllm.api.params import SamplingParams, is_form
from dfastllm.engine.decoding.canvas import Canvas
from dfastllm.engine.decoding.config import DecodingConfig
from dfastllm.engine.decoding.questions.form_tokens import TokenizedForm
from dfastllm.engine.decoding.text.detokenizer import Respacer, Stops
from dfastllm.engine.decoding.text.grammar import Matcher
from dfastllm.engine.decoding.text.thought import Thought
from dfastllm.engine.decoding.text.tool_calls import CallFormat
from dfastllm.engine.models.model import Model


@dataclass(frozen=True, kw_only=True, slots=True)
class RequestSpec:
    """What a request's choices share.

    Attributes:
        model: The model that runs it.
        params: With the defaults that apply.
        decoding: The mode, resolved.
        canvas: The sequence and its blocks.
        seed: The request's own, or one drawn for it, mixed with its prompt. None if it draws
            nothing.
        stop_ids: Tokens that end a choice; under a grammar, only where the text is valid.
        stops: Text that ends a choice.
        grammar: At its start; each choice forks it.
        thought: None if it cannot have one.
        form: For a form, and for `one_of`.
        score: The tokens to score, and the samples to take.
        echoes: Those tokens are the rest of a prompt, whose first token is all that precedes them.
        calls: How its tool calls are written, if it may make any.
        respacer: For a tokenizer that loses spaces, unless a grammar has checked the very bytes.
        tenant: Whose it is. Prefixes are shared only within one, whatever the salt.
    """

    model: Model
    params: SamplingParams
    decoding: DecodingConfig
    canvas: Canvas
    seed: int | None
    stop_ids: frozenset[int]
    stops: Stops
    grammar: Matcher | None = None
    thought: Thought | None = None
    form: TokenizedForm | None = None
    score: tuple[Sequence[int], int] | None = None
    echoes: bool = False
    calls: CallFormat | None = None
    respacer: Respacer | None = None
    tenant: str = ""

    @property
    def is_question(self) -> bool:
        """Whether it is a label, a form or a score, and not free text."""
        return is_form(self.params) or self.score is not None

    @property
    def has_penalties(self) -> bool:
        """Whether anything is added to its logits."""
        params = self.params
        is_counted = params.presence_penalty or params.frequency_penalty
        return bool(params.logit_bias or is_counted or params.repetition_penalty != 1)

    @property
    def most_tokens(self) -> int:
        """The tokens of the budget that it takes if every choice runs to `max_tokens`."""
        window, in_windows = self.model.window, self.params.n * self.window_span
        return window.budget_for(self._most_slots, in_windows) if window else self._most_slots

    @property
    def window_span(self) -> int:
        """The most positions that a choice needs at once in the layers with a sliding window.

        That is the window, a block to store, and the open block or all that is ever fed again.
        """
        canvas = self.canvas
        if not (window := self.model.window):
            return canvas.total_length
        is_rewritten = self.is_question or self.decoding.cache == "none"
        fed = canvas.total_length - canvas.shared_length if is_rewritten else canvas.blocks.size
        return int(min(canvas.total_length, window.size + canvas.blocks.size + fed))

    def excess(self, budget: int) -> int:
        """Return how many positions its choices must give up in all, to fit a budget."""
        if (window := self.model.window) and self.params.n * self.window_span <= budget:
            budget *= window.ratio
        return self._most_slots - budget

    @property
    def _most_slots(self) -> int:
        canvas = self.canvas
        return self.params.n * (canvas.total_length - canvas.shared_length) + canvas.shared_length
