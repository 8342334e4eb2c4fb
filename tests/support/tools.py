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
    "hermes": _template("{% for c in calls %}<tool_call>\n{{ c | tojson }}\n</tool_call>{% endfor %}"),
    "mistral": _template("[TOOL_CALLS] {{ calls | tojson }}"),
    "mistral named": _template(
        "{% for c in calls %}[TOOL_CALLS]{{ c.name }}[ARGS]{{ c.arguments | tojson }}{% endfor %}"
    ),
    "llama": _template("{% for c in calls %}{{ {'name': c.name, 'parameters': c.arguments} | tojson }}{% endfor %}"),
}
