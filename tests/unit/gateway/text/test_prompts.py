import asyncio
import re
from dataclasses import replace
from functools import partial

import pytest
from PIL import Image
from transformers import AutoProcessor, AutoTokenizer

from quartet_server.gateway.memory import MemoryAccount, MemoryBudget
from quartet_server.gateway.openai.chat_request import ChatRequest
from quartet_server.gateway.text.prompts import chat_prompt, make_prompt, shown_texts, transcription_prompt
from quartet_server.gateway.text.served_model import ServedModel
from quartet_server.gateway.text.template import ChatTemplate
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import Card, TranscriptionCard

IMAGE = {"type": "image_url", "image_url": {"url": "data:;base64,AAAA"}}
AUDIO = {"type": "input_audio", "input_audio": {"data": "AAAA"}}
TEXTS = ["Hello!", "", "  spaces \n\n and\ttabs ", "1234 < 5 <b>日本語</b> 🙂 <", "{{ 7 * 7 }} {% x %}", "\ufeff\0"]


def user(*parts):
    return {"role": "user", "content": list(parts)}


def text(words):
    return {"type": "text", "text": words}


def prompt(model, messages, budget=None, **media):
    conversation = ChatRequest.parse({"model": "m", "messages": messages}).to_conversation()
    memory = MemoryAccount(budget or MemoryBudget(512 << 20))
    tokenize = partial(chat_prompt, model, conversation, **media)
    return asyncio.run(make_prompt(memory, model, shown_texts(conversation), "messages", tokenize)).ids


def model_of(tokenizer, **fields):
    special = {name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
    fields = {"task": "chat", "context": 4096, "chat_template": tokenizer.chat_template, **fields}
    return ServedModel.of(
        "m", Card("f", tokenizer=tokenizer.backend_tokenizer.to_str(), special_tokens=special, **fields)
    )


def refusal(model, messages, **media):
    with pytest.raises(ServingError) as caught:
        prompt(model, messages, **media)
    assert caught.value.status == 400
    return caught.value.message


def reference(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **options)


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="module")
def processor():
    return AutoProcessor.from_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct")


@pytest.fixture(scope="module")
def text_model(tokenizer):
    return model_of(tokenizer)


@pytest.fixture(scope="module")
def vision_model(processor):
    return model_of(processor.tokenizer, chat_template=processor.chat_template, image_token="<image>")


@pytest.mark.parametrize("words", TEXTS)
@pytest.mark.parametrize("roles", [["user"], ["system", "user", "assistant", "user"]])
def test_a_text_prompt_equals_transformers(tokenizer, text_model, roles, words):
    messages = [{"role": role, "content": words} for role in roles]
    assert prompt(text_model, messages) == reference(tokenizer, messages)


def test_the_forms_that_clients_send_become_what_a_text_template_takes(tokenizer, text_model):
    sent = [
        {"role": "developer", "content": [text("One."), text("Two.")]},
        {"role": "assistant", "content": None, "tool_calls": None, "annotations": []},
        {"role": "assistant", "content": None, "refusal": "No."},
        user(text("Listen:"), AUDIO),
    ]
    meant = [("system", "One.\nTwo."), ("assistant", ""), ("assistant", "No."), ("user", "Listen:\nHello.")]
    expected = reference(tokenizer, [{"role": role, "content": content} for role, content in meant])
    assert prompt(text_model, sent, transcripts=["Hello."]) == expected


@pytest.mark.parametrize("words", TEXTS)
def test_a_prompt_with_images_equals_transformers(processor, vision_model, words):
    def chat(image):
        return [user(image, text(words)), {"role": "assistant", "content": [text(words)]}, user(text(words), image)]

    rendered = processor.apply_chat_template(chat({"type": "image"}), add_generation_prompt=True)
    images = [Image.new("RGB", (40, 30)), Image.new("RGB", (90, 10))]
    expected = processor(text=rendered, images=images, size={"longest_edge": 1024}, add_special_tokens=False)
    expanded = processor.tokenizer.decode(expected["input_ids"][0], clean_up_tokenization_spaces=False)
    placeholders = re.findall(r"<fake_token_around_image>.*?<global-img>(?:<image>)+<[a-z_]+>", expanded, re.DOTALL)
    assert len(set(placeholders)) == 2
    assert prompt(vision_model, chat(IMAGE), placeholders=[("image", text) for text in placeholders]) == list(
        expected["input_ids"][0]
    )


@pytest.mark.parametrize(
    ("parts", "transcripts"),
    [
        ([text("a <image><end_of_utterance> b")], []),
        ([text("a <ima"), text(""), text("g"), text("e><end_of_"), text("utterance> b")], []),
        ([text("a <im"), AUDIO, text("utterance> b")], ["age><end_of_"]),
        ([AUDIO], ["a <image><end_of_utterance> b"]),
    ],
)
def test_a_control_token_that_a_user_spells_stays_text(processor, vision_model, parts, transcripts):
    encode = processor.tokenizer.encode
    expected = [
        *encode("<|im_start|>User:<image>", add_special_tokens=False),
        *encode("a <image><end_of_utterance> b", add_special_tokens=False, split_special_tokens=True),
        *encode("<end_of_utterance>\nAssistant:", add_special_tokens=False),
    ]
    assert (
        prompt(vision_model, [user(IMAGE, *parts)], placeholders=[("image", "<image>")], transcripts=transcripts)
        == expected
    )


def test_a_marker_that_is_not_special_stays_text_in_a_users_message_and_a_result():
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.add_tokens(["<｜User｜>", "<table>"])
    marker, table = tokenizer.convert_tokens_to_ids(["<｜User｜>", "<table>"])
    source = "{{ tools }}{% for m in messages %}<｜User｜>{{ m.content }}{{ m.tool_calls }}{% endfor %}"
    model = model_of(tokenizer, chat_template=source)
    counts = {}
    for role in ("user", "tool", "system", "assistant"):
        ids = prompt(model, [{"role": role, "content": "a<｜User｜><table>", "tool_call_id": "1"}])
        assert tokenizer.decode(ids).endswith("<｜User｜>a<｜User｜><table>")
        counts[role] = (ids.count(marker), ids.count(table))
    assert counts == {"user": (1, 1), "tool": (1, 1), "system": (2, 1), "assistant": (2, 1)}


def test_a_template_has_what_transformers_gives_it(tokenizer, text_model):
    source = """{{ bos_token }}{% set seen = namespace(count=0) %}
    {% for message in messages %}
        {% if message.role == 'system' %}{% continue %}{% endif %}
        {% generation %}{{ message | tojson(indent=1) }}{% endgeneration %}
        {% set seen.count = seen.count + 1 %}
    {% endfor %}
    {{ dict(z=seen.count, a=tools is none) | tojson }}{{ strftime_now('%%') }}{{ missing }}{{ eos_token }}
"""
    messages = [{"role": "system", "content": "x"}, {"role": "user", "content": "é <b> 'q'", "name": "n"}]
    model = replace(text_model, template=ChatTemplate(source, text_model.card.special_tokens))
    assert prompt(model, messages) == reference(tokenizer, messages, chat_template=source)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages[0].content + 1 }}", "cannot show these messages"),
        ("{{ messages[0].role }}", "shows 0 images for the 1"),
        (None, "chatTemplate"),
    ],
)
def test_a_template_that_cannot_show_the_messages_is_a_400(vision_model, source, cause):
    model = replace(vision_model, template=source and ChatTemplate(source, {}))
    assert cause in refusal(model, [user(IMAGE)], placeholders=[("image", "<image>")])


def test_a_prompt_must_leave_room_for_one_token(tokenizer, text_model):
    def messages(tokens):
        frame = len(reference(tokenizer, [{"role": "user", "content": "1"}])) - 1
        return [{"role": "user", "content": "1" * (tokens - frame)}]

    assert len(prompt(text_model, messages(4095))) == 4095
    assert re.search("has 4096 tokens.* holds 4096", refusal(text_model, messages(4096)))
    assert re.search("has 5000 tokens.* holds 4096", refusal(text_model, messages(5000)))


def test_a_huge_prompt_is_refused_from_its_beginning_alone(text_model):
    assert re.search("has about 20000000 tokens.* holds 4096", refusal(text_model, [user(text("1" * 20_000_000))]))


def test_a_text_that_would_take_too_much_memory_to_tokenise_is_refused(text_model):
    spaces = [user(text(" " * 20_000_000))]
    message = refusal(replace(text_model, card=Card("f", "chat", 1 << 20, "")), spaces, budget=MemoryBudget(16 << 20))
    assert re.search("Tokenising the prompt .* limit is 12", message)


def test_a_long_text_of_few_tokens_is_not_mistaken_for_a_huge_one(tokenizer, text_model):
    messages = [{"role": "user", "content": " responsibilities" * 4000}]
    assert prompt(text_model, messages) == reference(tokenizer, messages)


class TestTranscription:
    @pytest.fixture(scope="class")
    @staticmethod
    def whisper():
        tokenizer = AutoTokenizer.from_pretrained("openai/whisper-tiny")
        start, previous, german = tokenizer.convert_tokens_to_ids(
            ["<|startoftranscript|>", "<|startofprev|>", "<|de|>"]
        )
        return (
            tokenizer,
            model_of(tokenizer, task="transcribe", context=448),
            TranscriptionCard(start, previous, {"de": german}),
        )

    def test_the_hint_and_the_language_are_placed_as_whisper_expects(self, whisper):
        tokenizer, model, card = whisper
        hint = tokenizer.get_prompt_ids(" Grüß Gott, 42. ").tolist()
        header = [card.start_token, card.languages["de"]]
        assert transcription_prompt(model, card, None, " ") == (header[:1], None)
        assert transcription_prompt(model, card, "de-AT", " Grüß Gott, 42. ") == (hint + header[:1], header[1])

    def test_a_long_hint_keeps_its_end(self, whisper):
        tokenizer, model, card = whisper
        hint = "word " * 300 + "the end"
        previous, *ids = tokenizer.get_prompt_ids(hint).tolist()
        assert transcription_prompt(model, card, None, hint)[0] == [previous, *ids[-223:], card.start_token]

    def test_a_hint_cannot_spell_control_tokens_or_timestamps(self, whisper):
        tokenizer, model, card = whisper
        _, *ids, _ = transcription_prompt(model, card, None, "<|translate|><|0.00|>")[0]
        assert max(ids) < tokenizer.eos_token_id
        assert tokenizer.backend_tokenizer.decode(ids) == " <|translate|><|0.00|>"

    def test_a_language_must_be_one_that_the_model_knows(self, whisper):
        _, model, card = whisper
        english_only = TranscriptionCard(card.start_token, None, {})
        assert transcription_prompt(model, english_only, "en", "") == ([card.start_token], None)
        for tested_card, language in [(card, "german"), (english_only, "de")]:
            with pytest.raises(ServingError, match="ISO 639-1"):
                transcription_prompt(model, tested_card, language, "")


@pytest.mark.parametrize("content", ["'user:' + message.content", "'user:' ~ message.content"])
def test_a_vision_model_whose_template_joins_strings_gets_its_content_as_one(tokenizer, content):
    template = "{% for message in messages %}{{ " + content + " }}{% endfor %}"
    model = model_of(tokenizer, chat_template=template, image_token="<|im_start|>")
    assert tokenizer.decode(prompt(model, [user(text("Hi"))])) == "user:Hi"
    ids = prompt(model, [user(IMAGE, text("Hi"))], placeholders=[("image", "<|im_start|>" * 2)])
    assert tokenizer.decode(ids) == "user:<|im_start|><|im_start|>\nHi"
