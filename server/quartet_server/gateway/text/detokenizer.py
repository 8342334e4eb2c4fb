"""An answer's text as its tokens arrive. Nothing is given out that a later token could change or take back."""

from collections.abc import Mapping, Sequence

from quartet_server.gateway.text.tokenizer import ChatTokenizer


class Detokenizer:
    """Decodes the newest tokens behind the ones before them, since a token's text depends on its neighbours."""

    def __init__(self, vocabulary: ChatTokenizer, markers: Mapping[int, str] = {}, before: Sequence[int] = ()) -> None:
        """`markers` are the special tokens whose text is wanted. `before` is a prompt that the text continues."""
        self._vocabulary = vocabulary
        self._markers = markers
        self._before = list(before[-4:])
        self._before_length = len(vocabulary.decode(self._before).rstrip("\ufffd"))
        self._pending: list[int] = []
        self.unsettled = ""
        """The text that follows what `push` has returned, if no more tokens come."""

    def push(self, token: int) -> str:
        if token in self._markers:
            text, self._pending, self.unsettled = self.unsettled + self._markers[token], [], ""
            return text
        if not self._vocabulary.has_text(token):
            return ""
        self._pending.append(token)
        text = self._vocabulary.decode(self._before + self._pending)[self._before_length :]
        # Half a character decodes as U+FFFD. A run of raw bytes turns wholly into those if any later byte is wrong.
        if text.endswith("\ufffd") or self._vocabulary.is_raw_byte(token):
            self.unsettled = text
            return ""
        self._before, self._pending, self.unsettled = self._pending, [], ""
        self._before_length = len(self._vocabulary.decode(self._before))
        return text


class AnswerText:
    """Ends before the first stop string, at the token that completes it."""

    def __init__(
        self,
        vocabulary: ChatTokenizer,
        stops: Sequence[str],
        markers: Mapping[int, str] = {},
        before: Sequence[int] = (),
    ) -> None:
        self._detokenizer = Detokenizer(vocabulary, markers, before)
        self._stops = [stop for stop in stops if stop]
        self._held = ""
        self.stopped = False
        self.cut = ""
        """The stop string, and what followed it in its last token."""

    @property
    def holding(self) -> bool:
        return bool(self._held or self._detokenizer.unsettled)

    def push(self, token: int) -> str:
        """The text that can now be sent. Push no more once `stopped`."""
        settled = self._detokenizer.push(token)
        if not self._stops:
            return settled
        settled = self._held + settled
        whole = settled + self._detokenizer.unsettled
        if found := [at for stop in self._stops if (at := whole.find(stop)) >= 0]:
            self.stopped, self.cut = True, whole[min(found) :]
            return whole[: min(found)]
        safe = next((at for at in range(len(settled)) if self._begins_a_stop(settled[at:])), len(settled))
        self._held = settled[safe:]
        return settled[:safe]

    def rest(self) -> str:
        """What was held back, when the last token has been pushed."""
        return "" if self.stopped else self._held + self._detokenizer.unsettled

    def _begins_a_stop(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops)
