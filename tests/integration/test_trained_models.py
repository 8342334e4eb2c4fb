"""Trained checkpoints on the paths that tiny ones cover everywhere else: experts, SmolVLM2 and quantised weights."""

import json

import pytest
import torch
import transformers
from transformers.models.smolvlm.image_processing_pil_smolvlm import SmolVLMImageProcessorPil
from transformers.models.smolvlm.processing_smolvlm import get_image_prompt_string

from quartet_server.contract.settings import HubSource
from quartet_server.models.cards import load_tokenizer
from quartet_server.storage.download import fetch
from tests.support.chat import ask
from tests.support.deployment import ONE_POD, SMOLLM, serve
from tests.support.engine import Engine, generation, load_decoder, reference_logits
from tests.support.gguf_files import tokenizer_keys, write_gguf
from tests.support.prompts import picture
from tests.support.quantizing import FORMATS, int4, save_quantized
from tests.support.tools import TOOLS
from tests.unit.models.test_generic import plan_of

pytestmark = pytest.mark.long

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


def check_answer(path, model, most_over_file_size, **options):
    """Checks that the greedy answer is transformers' and right, and what the decoder holds."""
    plan = plan_of(path, activations="wide", **options)
    tokenizer = load_tokenizer(plan.checkpoint)
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    decoder = load_decoder(path, plan.parts["decoder"].backend)
    engine = Engine(decoder)
    engine.start(0, generation(prompt, 12))
    engine.run()
    answer = engine.answer(0)
    assert answer == reference_logits(model, prompt, answer).argmax(-1).tolist()
    assert "Paris" in tokenizer.decode(answer)
    file = path if path.is_file() else path / "model.safetensors"
    assert decoder.weight_bytes < most_over_file_size * file.stat().st_size
    assert plan.profile().weight_bytes == pytest.approx(decoder.weight_bytes, rel=0.05)


def test_granite_gives_transformers_tokens_in_the_size_of_its_file():
    folder = fetch(HubSource(repo=GRANITE))
    check_answer(folder, transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), 1.1)


@pytest.mark.parametrize("format_name", FORMATS)
def test_smollm2_answers_in_each_format_in_the_size_of_its_file(tmp_path, format_name):
    model = save_quantized(fetch(HubSource(repo=SMOLLM)), tmp_path, format_name)
    check_answer(tmp_path, model, 1.15)
    (tmp_path / "unpacked/model.safetensors").unlink()


@pytest.mark.parametrize("type_name", ["Q8_0", "Q5_1", "Q4_0"])  # the package cannot quantise to the K types
def test_smollm2_answers_from_gguf_in_the_size_of_its_file(tmp_path, type_name):
    folder = fetch(HubSource(repo=SMOLLM))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    file = tmp_path / "model.gguf"
    check_answer(file, write_gguf(file, model, {"token_embd": "Q8_0", "": type_name}, tokenizer_keys(folder)), 1.15)


def test_smollm2_answers_in_int4_in_under_six_bits_a_weight():
    folder = fetch(HubSource(repo=SMOLLM))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1:
            parameter.data = torch.tensor(int4(name, parameter.detach().numpy()))
    check_answer(folder, model, 5.6 / 16, quantization="int4")


def test_smolvlm2_gives_transformers_answer_for_an_image(tmp_path):
    """Its processor needs torchvision and num2words, so the processor's steps are taken one by one here."""
    folder = fetch(HubSource(repo=SMOLVLM2))
    image = picture(1)
    models = [{"uri": f"hf://{SMOLVLM2}", "imageDetail": "low", "kvCache": {"dtype": "float32"}}]
    with serve(tmp_path, {"models": models, **ONE_POD}) as deployment:
        reply = ask(deployment, SMOLVLM2, [image, "Describe it."], max_tokens=16)

    placeholder = get_image_prompt_string(0, 0, 64, "<fake_token_around_image>", "<image>", "<global-img>")
    text = f"<|im_start|>User:{placeholder}Describe it.<end_of_utterance>\nAssistant:"
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt")
    pixels = SmolVLMImageProcessorPil.from_pretrained(folder)([[image]], do_image_splitting=False, return_tensors="pt")
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    expected = model.generate(**inputs, **pixels, max_new_tokens=16, do_sample=False)[0].tolist()
    assert reply.prompt_token_ids + reply.choices[0].token_ids == expected


def test_granite_finishes_a_loop_of_call_result_and_answer_on_its_own_template(tmp_path):
    messages = [{"role": "user", "content": "What is the weather in Paris, in celsius?"}]
    with serve(tmp_path, {"models": [{"uri": f"hf://{GRANITE}"}], **ONE_POD}) as deployment:
        options = {"model": GRANITE, "tools": TOOLS, "temperature": 0, "max_tokens": 80}
        asked = deployment.client.chat.completions.create(messages=messages, **options)
        (call,) = asked.choices[0].message.tool_calls
        messages += [asked.choices[0].message, {"role": "tool", "tool_call_id": call.id, "content": "17 degrees, rain"}]
        answered = deployment.client.chat.completions.create(messages=messages, **options)
    assert (call.function.name, json.loads(call.function.arguments)["city"]) == ("get_weather", "Paris")
    assert "17" in answered.choices[0].message.content
    assert answered.usage.prompt_tokens_details.cached_tokens > 0.9 * asked.usage.prompt_tokens
