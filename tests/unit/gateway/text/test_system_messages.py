"""A system message after the first reaches the model, whatever its chat template makes of one."""

import pytest

from quartet_server.gateway.text.system_messages import fit_system_messages
from quartet_server.gateway.text.template import ChatTemplate
from tests.support.real_templates import SPECIAL_TOKENS, real_templates
from tests.unit.gateway.agents.scripted_agent import MODEL, Agent
from tests.unit.gateway.scripted import gateway_before

SHOWING = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
DROPPING = SHOWING.replace("in messages", "in messages if m.role != 'system' or m == messages[0]")
REFUSING = SHOWING.replace("[", "{{ raise_exception('No.') if m.role == 'system' and not loop.first else '' }}[")
ROLES = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}


def messages_of(letters):
    return [{"role": ROLES[letter], "content": f"{letter}{number}"} for number, letter in enumerate(letters)]


def prompt(source, messages):
    render = ChatTemplate(source, SPECIAL_TOKENS).render
    return render(fit_system_messages(messages, render))


@pytest.mark.parametrize("source", [DROPPING, REFUSING], ids=["dropping", "refusing"])
@pytest.mark.parametrize(
    ("letters", "expected"),
    [
        ("ssu", "[system]s0 s1[user]u2"),
        ("us", "[user]u0 s1"),
        ("suats", "[system]s0[user]u1[assistant]a2[tool]t3 s4"),
        ("uassuu", "[user]u0[assistant]a1[user]s2 s3 u4[user]u5"),
    ],
)
def test_a_later_system_message_joins_its_neighbour_only_where_it_would_be_lost(source, letters, expected):
    messages = messages_of(letters)
    assert prompt(source, messages) == expected.replace(" ", "\n\n")
    assert prompt(SHOWING, messages) == "".join(f"[{message['role']}]{message['content']}" for message in messages)


@pytest.mark.parametrize("source", real_templates(pytest.mark.long))
@pytest.mark.parametrize("letters", ["ssu", "sus", "suasu", "susaus"])
def test_every_real_template_shows_every_system_message(source, letters):
    messages = [message | {"content": f"<{message['content']}>"} for message in messages_of(letters)]
    text = prompt(source, messages)
    assert [message for message in messages if message["content"] not in text] == []


async def test_a_served_model_that_takes_parts_is_shown_a_later_system_message():
    parts = "{% for part in m.content %}{{ part.text or '<image>' }}{% endfor %}"
    agent = Agent("Fine.", template=REFUSING.replace("{{ m.content }}", parts))
    image = {"role": "user", "content": [{"type": "input_image", "image_url": "data:;base64,YQ=="}]}
    items = [image, {"role": "developer", "content": "Look."}, *messages_of("asu")]
    async with gateway_before(agent) as gateway:
        await gateway.client.responses.create(model=MODEL, input=items)
    assert agent.prompts == ["[user]<image>Look.[assistant]a0[user]s1\n\nu2"]
