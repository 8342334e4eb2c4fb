"""An answer's text as its tokens arrive. Nothing is given out that a later token could change or take back."""

from collections.abc import Mapping, Sequence

from quartet_server.gateway.text.forms.thoughts import ThoughtReader
from quartet_server.gateway.text.tokenizer import ModelTokenizer

_CHARACTER_TOKENS = 4  # enough for the bytes of any character
_MAX_PENDING_TOKENS = 256  # they are all decoded again with each new one, and a bias can make every one a stray byte
_REPLACEMENT = "\ufffd"  # what part of a character decodes as


class Detokenizer:
    """Decodes the newest tokens behind the ones before them, since a token's text depends on its neighbours."""

    def __init__(self, tokenizer: ModelTokenizer, markers: Mapping[int, str] = {}, prompt: Sequence[int] = ()) -> None:
        """`markers` are the special tokens whose text is wanted. A `prompt` is given if the text continues it."""
        self._tokenizer = tokenizer
        self._markers = markers
        self._context = list(prompt[-_CHARACTER_TOKENS:])
        self._context_length = len(tokenizer.decode(self._context).rstrip(_REPLACEMENT))
        self._pending: list[int] = []
        self._is_settled = not prompt
        """Whether the tokens so far are known to end with a whole character."""
        self.unsettled = ""
        """The text that follows what `push` has returned, if no more tokens come."""

    def push(self, token: int) -> str:
        """Returns the text that this token settles."""
        if token in self._markers:
            text = self.unsettled + self._markers[token]
            self._pending = []
            self.unsettled = ""
            return text
        if self._is_settled and (text := self._tokenizer.fixed_text(token)):
            self._context = [token]
            self._context_length = len(text)
            return text
        if not self._tokenizer.has_text(token):
            return ""
        self._pending.append(token)
        self._is_settled = False
        text = self._tokenizer.decode(self._context + self._pending)[self._context_length :]
        # Half a character decodes as U+FFFD. A run of raw bytes turns wholly into those if any later byte is wrong.
        is_partial = text.endswith(_REPLACEMENT)
        limit = _MAX_PENDING_TOKENS + (_CHARACTER_TOKENS if is_partial else 0)  # a sound run is cut between characters
        if (is_partial or self._tokenizer.is_raw_byte(token)) and len(self._pending) < limit:
            self.unsettled = text
            return ""
        self._is_settled = not is_partial
        self._context = self._pending
        self._context_length = len(self._tokenizer.decode(self._context))
        self._pending = []
        self.unsettled = ""
        return text


class AnswerText:
    """An answer's text up to its first stop string. The answer ends at the token that completes the stop string.

    If it is given a `thought` reader, that has the text first, and only what follows the thought is the answer's.
    """

    def __init__(
        self,
        tokenizer: ModelTokenizer,
        stops: Sequence[str],
        markers: Mapping[int, str] = {},
        prompt: Sequence[int] = (),
        thought: ThoughtReader | None = None,
    ) -> None:
        self._thought = thought
        self._detokenizer = Detokenizer(tokenizer, markers, prompt)
        self._stops = [stop for stop in stops if stop]
        self._held = ""
        """Settled text that may be the beginning of a stop string."""
        self.stopped = False
        self.stop_string: str | None = None
        self.cut = ""
        """The stop string, and what followed it in its last token."""

    @property
    def holding(self) -> bool:
        """Some of the tokens' text has not been given out yet."""
        return bool(self._held or self._detokenizer.unsettled or (self._thought and not self._thought.is_over))

    def push(self, token: int, may_stop: bool = True) -> str:
        """Returns the text that can now be sent. Push no more once `stopped`.

        Stop strings are looked for from the first token on that `may_stop`.
        """
        settled = self._detokenizer.push(token)
        if self._thought:
            settled = self._thought.push(settled)
            if not self._thought.is_over:
                return ""
        return self._before_stop(settled, self._detokenizer.unsettled) if may_stop else settled

    def _before_stop(self, settled: str, unsettled: str) -> str:
        if not self._stops:
            return settled
        settled = self._held + settled
        whole = settled + unsettled
        stop_starts = [(whole.index(stop), stop) for stop in self._stops if stop in whole]
        if stop_starts:
            end, self.stop_string = min(stop_starts)
            self.stopped = True
            self.cut = whole[end:]
            return whole[:end]
        safe_length = self._safe_length(settled)
        self._held = settled[safe_length:]
        return settled[:safe_length]

    def rest(self) -> str:
        """Returns what was held back, once the last token has been pushed."""
        if self.stopped:
            return ""
        if self._thought and not self._thought.is_over:
            text = self._before_stop(self._thought.push(self._detokenizer.unsettled, is_last=True), "")
            return text if self.stopped else text + self._held
        return self._held + self._detokenizer.unsettled

    def _safe_length(self, text: str) -> int:
        """Returns how much of the text comes before any ending that may begin a stop string."""
        for start in range(len(text)):
            ending = text[start:]
            if any(stop.startswith(ending) for stop in self._stops):
                return start
        return len(text)
