"""Takes the thought off the beginning of an answer."""

from quartet_server.gateway.text.forms.cursor import Cursor, Waiting
from quartet_server.gateway.text.forms.description import ThoughtForm
from quartet_server.gateway.text.forms.phrases import SPACE, pattern_of


class ThoughtReader:
    """Whatever a thought holds is only thought: no stop string or call is looked for in it."""

    def __init__(self, form: ThoughtForm, begins_inside: bool) -> None:
        self.is_thinking = begins_inside
        self.has_thought = begins_inside
        """A thought has begun, and may have ended."""
        self._is_over = False
        self._thought = ""
        self._cursor = Cursor()
        self._reading = self._read(form)

    @property
    def is_over(self) -> bool:
        """All further text is the answer's."""
        return self._is_over

    @property
    def has_ended(self) -> bool:
        """No more text will be thought, though white space after it may still be passed over."""
        return self._is_over or (self.has_thought and not self.is_thinking)

    @property
    def may_be_closing(self) -> bool:
        """The last text may be the beginning of the thought's closer, or of its opener."""
        return bool(self._cursor.unread.strip())

    def push(self, text: str, is_last: bool = False) -> str:
        """Returns the text that comes after the thought."""
        if self._is_over:
            return text
        self._cursor.unread += text
        self._cursor.has_ended = is_last
        next(self._reading, None)
        return self._cursor.unread if self._is_over else ""

    def take(self) -> str:
        """Returns the thought's text since the last call."""
        thought = self._thought
        self._thought = ""
        return thought

    def _add(self, text: str) -> None:
        self._thought += text

    def _read(self, form: ThoughtForm) -> Waiting[None]:
        cursor = self._cursor
        closer = pattern_of(form.closer)
        if (yield from cursor.match(pattern_of(form.opener))):  # some write it though the prompt has it
            self.is_thinking = self.has_thought = True
        if self.is_thinking:
            yield from cursor.match(SPACE)
            yield from cursor.until(closer, self._add)
            self.is_thinking = False
            yield from cursor.match(SPACE)
        else:  # a model that does not think may only close the thought
            yield from cursor.match(closer + SPACE)
        self._is_over = True
