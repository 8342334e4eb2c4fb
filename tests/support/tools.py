"""Two tools, and a chat template in each family's way of writing calls."""

WEATHER = {
    "name": "get_weather",
    "description": "The weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string", "maxLength": 20}, "unit": {"enum": ["celsius", "fahrenheit"]}},
        "required": ["city", "unit"],
        "additionalProperties": False,
    },
}
TOOLS = [{"type": "function", "function": WEATHER}, {"type": "function", "function": {"name": "get_time"}}]


def _template(calls):
    """Returns a ChatML template, in which the Jinja fragment `calls` writes a message's tool calls."""
    return (
        "{% if tools %}<|im_start|>system\nYou can call: {{ tools | tojson }}<|im_end|>\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "{% if m.tool_calls %}{% set calls = m.tool_calls | map(attribute='function') | list %}" + calls + "{% endif %}"
        "<|im_end|>\n{% endfor %}<|im_start|>assistant\n\n"
    )


TEMPLATES = {
    "hermes": _template(
        "{% for c in calls %}<tool_call>\n{{ c | tojson }}\n</tool_call>{{ '' if loop.last else '\\n' }}{% endfor %}"
    ),
    "mistral": _template("[TOOL_CALLS] {{ calls | tojson }}"),
    "mistral named": _template(
        "{% for c in calls %}[TOOL_CALLS]{{ c.name }}[ARGS]{{ c.arguments | tojson }}{% endfor %}"
    ),
    "llama": _template("{% for c in calls %}{{ {'name': c.name, 'parameters': c.arguments} | tojson }}{% endfor %}"),
}


def _listed(call, argument):
    """Returns a template whose calls list their arguments. The fragments have `c`, and `key` and `value`."""
    arguments = "{% for key, value in c.arguments.items() %}" + argument + "{% endfor %}"
    return _template("{% for c in calls %}" + call.replace("...", arguments) + "{% endfor %}")


_BARE = "{{ value if value is string else value | tojson }}"
# No model has these very forms, so reading them shows that a form is learnt, and not looked up.
MADE_UP = {
    "wrapped": _template(
        "<|acts|>{% for c in calls %}<|act|>{{ c.name }}#{{ loop.index }}<|with|>{{ c.arguments | tojson }}"
        "{% endfor %}<|done|>"
    ),
    "tagged": _listed("<run tool='{{ c.name }}'>\n...</run>\n", "<set {{ key }}>\n" + _BARE + "\n</set>\n"),
    "python": _listed(
        "<|do|>{{ c.name }}(...)<|did|>", "{{ key }}={{ value | tojson }}{{ '' if loop.last else ', ' }}"
    ),
}
THINKING = (
    TEMPLATES["hermes"]
    .replace(
        "{{ m.content }}",
        "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}",
    )
    .removesuffix("\n")
    + "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% elif starts_thinking %}<think>\n{% endif %}"
)
"""A template in which the model opens its own thought, or with `starts_thinking` finds it open."""
