"""Chat templates, in the environment that transformers gives them."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from quartet_server.wire.errors import ServingError

_PROBE_TEXT = "one\ntwo"  # a template that prints a list as Python does would write the line break as an escape


class ChatTemplate:
    """A compiled Jinja template that turns messages and tools into a prompt's text."""

    def __init__(self, source: str, variables: Mapping[str, str]) -> None:
        """Raises `jinja2.TemplateSyntaxError`."""
        self.source = source
        self._template = _environment.from_string(source)
        self._variables = variables

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[object] = (),
        param: str = "messages",
        variables: Mapping[str, Any] = {},
        opens_answer: bool = True,
    ) -> str:
        """Returns the text up to where the assistant's answer begins. A failure is a 400 that names `param`."""
        given = {"documents": None, **variables, **self._variables}
        try:
            return self._template.render(
                given, messages=messages, tools=tools or None, add_generation_prompt=opens_answer
            )
        except Exception as error:  # a template is a program, and most fail by accident on what they do not expect
            message = f"The model's chat template cannot show these messages: {error}"
            raise ServingError(400, message, param=param) from error

    def needs_text_content(self) -> bool:
        """Tells whether the template shows a message whose content is a text, and not one whose content is parts."""

        def shows(content: object) -> bool:
            try:
                return _PROBE_TEXT in self.render([{"role": "user", "content": content}])
            except ServingError:
                return False

        return shows(_PROBE_TEXT) and not shows([{"type": "text", "text": _PROBE_TEXT}])


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and adds nothing to a prompt."""

    tags = {"generation"}  # noqa: RUF012 (jinja2 declares it as an instance variable)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_unchanged"), [], [], body).set_lineno(line)

    def _unchanged(self, caller: Callable[[], str]) -> str:
        return caller()


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Replaces jinja2's own filter, which escapes for HTML and sorts the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


_environment = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
)
_environment.filters["tojson"] = _to_json
_environment.globals["raise_exception"] = _raise_exception
_environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
