"""The program that runs llguidance for a rank. Each fork of it compiles one grammar, and computes that grammar's masks.

It imports no torch. A reply is a mask, nothing, or a text that says what went wrong.
"""

from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from quartet_server.runtime.sandbox import serve_forks

_PARSER_LIMITS = LLParserLimits(verbose_errors=False)
_MAX_CAUSE_CHARACTERS = 300


class _Matchers:
    """One compiled grammar, and each answer's position in it."""

    _compiled: LLMatcher

    def __init__(self, setup: tuple[str, int, list[int]]) -> None:
        self._answers: dict[int, LLMatcher] = {}
        self._tokenizer: LLTokenizer | str
        try:
            self._tokenizer = _tokenizer(*setup)
        except ValueError as error:
            self._tokenizer = f"The model's tokenizer cannot be held to a format: {error}"

    def __call__(self, request: list[Any]) -> bytes | str | None:
        operation, *arguments = request
        return self._compile(*arguments) if operation == "compile" else self._mask(*arguments)

    def _compile(self, grammar: str) -> str | None:
        if isinstance(self._tokenizer, str):
            return self._tokenizer
        self._compiled = LLMatcher(self._tokenizer, grammar, log_level=0, limits=_PARSER_LIMITS)
        return _problem(self._compiled)

    def _mask(self, answer: int, new_tokens: list[int], ended_answers: list[int]) -> bytes | str:
        """Returns a bit for each token, which is set if the token may come next."""
        if answer not in self._answers:
            self._answers[answer] = self._compiled.deep_copy()
        matcher = self._answers[answer]
        for ended in ended_answers:
            self._answers.pop(ended, None)
        matcher.consume_tokens(new_tokens)
        mask = matcher.compute_bitmask()
        return _problem(matcher) or mask


def _problem(matcher: LLMatcher) -> str | None:
    if not matcher.is_error():
        return None
    return f"The answer cannot be held to the schema: {matcher.get_error().splitlines()[0][:_MAX_CAUSE_CHARACTERS]}"


def _tokenizer(tokenizer_json: str, vocabulary: int, end_tokens: list[int]) -> LLTokenizer:
    tokenizer = LLTokenizer(tokenizer_json, eos_token=end_tokens, slices=LLTokenizer.json_slices())
    if tokenizer.vocab_size < vocabulary:  # the model's output is padded
        return LLTokenizer(tokenizer_json, vocabulary, end_tokens, LLTokenizer.json_slices())
    return tokenizer


if __name__ == "__main__":
    serve_forks(_Matchers)
