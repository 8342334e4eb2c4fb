"""From one choice's tokens to its events: first the thought comes off, then stop strings apply, then calls are read."""

from array import array
from dataclasses import dataclass, field

from quartet_server.gateway.pipelines.events import (
    ArgumentsDelta,
    CallStart,
    ChoiceEvent,
    Finish,
    ReasoningDelta,
    TextDelta,
    ToolCallDelta,
)
from quartet_server.gateway.text.conversation import GenerationOptions, ToolOptions
from quartet_server.gateway.text.detokenizer import AnswerText
from quartet_server.gateway.text.forms.description import AnswerForm
from quartet_server.gateway.text.forms.phrases import text_of
from quartet_server.gateway.text.forms.reading import AnswerReader, Arguments, Call, Piece, Thought
from quartet_server.gateway.text.forms.thoughts import ThoughtReader
from quartet_server.gateway.text.logprobs import LogprobBuffer
from quartet_server.gateway.text.tokenizer import ModelTokenizer
from quartet_server.wire.messages import FinishReason, Generation, Tokens


@dataclass(frozen=True)
class Decoding:
    """How the answers to one prompt are read."""

    form: AnswerForm = field(default_factory=AnswerForm)
    tools: ToolOptions = field(default_factory=ToolOptions)
    is_thinking: bool = False
    """The prompt ends inside a thought."""
    thought_budget: int | None = None
    continued: bool = False
    """An answer is decoded as what follows the prompt's text, and not as the beginning of a text."""


class ChoiceDecoder:
    """One choice's thought, text, calls and log-probabilities, as its tokens arrive."""

    def __init__(
        self, tokenizer: ModelTokenizer, generation: Generation, options: GenerationOptions, decoding: Decoding
    ) -> None:
        form = decoding.form
        tools = decoding.tools
        prompt = generation.prompt if decoding.continued else []
        spelt = None if options.keep_special_tokens else [*form.texts(with_calls=bool(tools.shown)), *options.stop]
        self.token_ids = array("i")
        self.reasoning_tokens = 0
        self._tokenizer = tokenizer
        self._decoding = decoding
        self._options = options
        self._max_tokens = generation.max_tokens
        self._thought = ThoughtReader(form.thought, decoding.is_thinking) if form.thought else None
        self._text = AnswerText(tokenizer, options.stop, tokenizer.special_tokens(spelt), prompt, self._thought)
        self._reader = AnswerReader(form, tools) if tools.shown or form.text_opener else None
        self._logprobs = LogprobBuffer(tokenizer, begins_text=not prompt)
        self._was_closed = False

    def due_closer(self) -> list[int]:
        """Returns, once, the tokens that end a thought that has used its budget, if the answer has room for them."""
        form = self._decoding.form.thought
        if not (form and self._is_over_budget):
            return []
        self._was_closed = True
        closer = self._tokenizer.encode(text_of(form.closer))
        return closer if len(self.token_ids) + len(closer) < self._max_tokens else []

    @property
    def _is_over_budget(self) -> bool:
        budget = self._decoding.thought_budget
        if budget is None or self._was_closed or not (self._thought and self._thought.is_thinking):
            return False
        return len(self.token_ids) >= budget and not self._thought.may_be_closing

    def push(self, tokens: Tokens) -> list[ChoiceEvent]:
        """Decodes a step's tokens, up to any that completes a stop string or uses up the thought's budget."""
        delta = TextDelta("", [], [])
        if self._options.max_tokens == 0:  # a pod samples a token after any prompt
            return [delta, Finish("length")]
        reason = tokens.finish
        is_plain = not (reason or tokens.logprobs or self._thought or self._options.stop)
        if is_plain:  # nothing depends on which token a piece of the text came from
            delta.text = "".join(map(self._text.push, tokens.ids))
            delta.token_ids += tokens.ids
            self.token_ids.extend(tokens.ids)
        for position, token in enumerate(() if is_plain else tokens.ids):
            if position and self._is_over_budget:
                reason = None
                break
            self._push_token(token, tokens, position, delta)
            if self._text.stopped:
                reason = "stop"
                break
        if reason:
            delta.text += self._text.rest()
            delta.logprobs = self._logprobs.take(cut_bytes=len(self._text.cut.encode()))
        elif not self._text.holding:
            delta.logprobs = self._logprobs.take()
        thought = self._thought.take() if self._thought else ""
        events: list[ChoiceEvent] = [ReasoningDelta(thought), delta] if thought else [delta]
        if self._reader:
            return events + self._read(self._reader, delta, reason)
        return [*events, Finish(reason, stop_string=self._text.stop_string)] if reason else events

    def _push_token(self, token: int, tokens: Tokens, position: int, delta: TextDelta) -> None:
        thought = self._thought
        was_over = thought is None or thought.has_ended
        is_end_token = tokens.finish == "stop" and position == len(tokens.ids) - 1
        has_text = self._tokenizer.has_text(token) and not (is_end_token and token in self._options.stop_tokens)
        if has_text or not is_end_token:
            delta.text += self._text.push(token, may_stop=len(self.token_ids) >= self._options.min_tokens)
        delta.token_ids.append(token)
        self.token_ids.append(token)
        if tokens.logprobs and has_text:
            self._logprobs.push(token, tokens.logprobs[position])
        elif tokens.logprobs and self._options.scores_prompt:  # callers find the prompt's end by counting from the back
            self._logprobs.push_without_text(token, tokens.logprobs[position])
        if thought and thought.has_thought and not was_over:
            self.reasoning_tokens = len(self.token_ids)
            self._logprobs.discard()

    def _read(self, reader: AnswerReader, delta: TextDelta, reason: FinishReason | None) -> list[ChoiceEvent]:
        """Takes the calls out of a step's text. Returns the events that follow the step's `TextDelta`."""
        pieces = reader.push(delta.text, is_last=reason is not None)
        delta.text = ""
        events: list[ChoiceEvent] = []
        for piece in pieces:
            if isinstance(piece, str) and not events:
                delta.text += piece
                continue
            events.append(_event(piece))
            if isinstance(events[-1], ToolCallDelta) and self._decoding.tools.single_call:
                return [*events, Finish("tool_calls")]
        if reason == "stop" and reader.call_count and not reader.is_broken:
            return [*events, Finish("tool_calls")]
        if reason or reader.is_broken:
            events.append(Finish(reason or "stop", stop_string=self._text.stop_string))
        return events


def _event(piece: Piece) -> ChoiceEvent:
    match piece:
        case Call(call_id, name, None):
            return CallStart(call_id, name)
        case Call(call_id, name, str(arguments)):
            return ToolCallDelta(call_id, name, arguments)
        case Arguments(text):
            return ArgumentsDelta(text)
        case Thought(text):
            return ReasoningDelta(text)
    return TextDelta(str(piece), [], [])
