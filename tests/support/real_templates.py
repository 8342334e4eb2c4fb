"""Real chat templates from beside the checkout, and the turns that they write, found without Quartet's help."""

import json
import os
import re
from itertools import takewhile
from pathlib import Path

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

FOLDER = Path(os.environ.get("QUARTET_TEMPLATES") or Path(__file__).parents[3] / "shared/checkpoints/templates")
SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
MARKER = re.compile(r"<[^<>\s=]+>|\[[A-Z_/]{4,}\]|｜DSML｜")
QUESTION = {"role": "user", "content": "Well?"}


def real_templates(*marks):
    """Returns each template as a parameter of a test, or one that skips it."""
    missing = pytest.param("", marks=pytest.mark.skip("../shared/checkpoints/templates is not there"))
    files = sorted(FOLDER.glob("*.jinja"))
    return [pytest.param(file.read_text(), id=file.stem, marks=marks) for file in files] or [missing]


def rendered(source, messages, tools=None, **variables):
    (text,), _ = render_jinja_template([messages], tools=tools, chat_template=source, **SPECIAL_TOKENS, **variables)
    return text


def recital(source, tools, calls):
    """Returns what a model of this template would write for the calls, or None if it does not show them all."""

    def turn(**fields):
        return rendered(source, [QUESTION, {"role": "assistant", "content": "", **fields}], tools).partition("Well?")[2]

    def tool_calls(convert):
        functions = [{"name": name, "arguments": convert(arguments)} for name, arguments in calls]
        return [{"id": f"call0000{n}", "type": "function", "function": f} for n, f in enumerate(functions)]

    prompt = rendered(source, [QUESTION], tools, add_generation_prompt=True).partition("Well?")[2]
    for fields in ({"tool_calls": tool_calls(dict)}, {"tool_calls": tool_calls(_as_text)}):
        try:
            text = turn(**fields, reasoning_content="")
            break
        except Exception:  # it takes arguments as text, or one call at a time
            text = ""
    if not all(name in text for name, _ in calls):
        return None
    ending = _common_start(text[::-1], turn(content="Yes", reasoning_content="")[::-1])[::-1]
    ending = ending[min((ending.index(sign) for sign in "<[" if sign in ending), default=len(ending)) :]
    shared = _common_start(prompt, text)
    if shared != prompt and shared.rfind("<") > shared.rfind(">"):
        shared = shared[: shared.rfind("<")]
    written = text.removeprefix(shared).removesuffix(ending)
    if prompt.rstrip().endswith("<think>"):
        return "Hm.</think>" + written.rpartition("</think>")[2]
    return written.rpartition("</think>")[2] if prompt.rstrip().endswith("</think>") else written


def _common_start(first, second):
    return "".join(one for one, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))


def _as_text(arguments):
    return json.dumps(arguments, ensure_ascii=False)
