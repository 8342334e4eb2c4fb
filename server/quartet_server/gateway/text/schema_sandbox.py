"""The program in which a gateway has llguidance try new schemas. Each fork of it tries those of one request."""

from llguidance import LLMatcher, LLParserLimits

from quartet_server.runtime.sandbox import serve_forks

_MAX_CAUSE_CHARACTERS = 400


def _first_problem(rules: list[str]) -> str:
    """Returns why one of the rules cannot be compiled, or an empty text."""
    for rule in rules:
        problem = LLMatcher.validate_grammar(f"start: {rule}", limits=LLParserLimits(verbose_errors=False))
        if problem:
            return problem.splitlines()[0][:_MAX_CAUSE_CHARACTERS]
    return ""


if __name__ == "__main__":
    serve_forks(lambda _: _first_problem)
