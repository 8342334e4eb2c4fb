"""Takes a question about two images through a model's encoder and decoder, and through transformers' whole model."""

import io

import numpy as np
import torch
from PIL import Image

from quartet_server.contract.roles import Role
from quartet_server.engine.kvcache.transfer import pack_embedding
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.registry import family_of
from quartet_server.wire.messages import Encode, MediaRef
from tests.support.engine import Engine, generation, load_decoder
from tests.support.families import load_encoder
from tests.support.paths import POOL_TOKENS, native_backend

ANSWER_TOKENS = 3


def noise(width, height):
    return Image.fromarray(np.random.default_rng(width).integers(256, size=(height, width, 3), dtype=np.uint8))


@torch.inference_mode()
def encode(encoder, image):
    """Returns an image's placeholder, reference and embedding."""
    file = io.BytesIO()
    image.save(file, "PNG")
    inputs = encoder.plan(Encode("m", "f", "image", file.getvalue()), 1 << 30, lambda: None).run(lambda: None)
    (unit,) = inputs.units
    ref = MediaRef(str(image.size), unit.rows, inputs.token, unit.grid, two_way=unit.two_way)
    embedding = torch.cat(encoder.encode(unit.tiles))
    assert len(embedding) == unit.rows
    return inputs.placeholder, ref, pack_embedding(embedding)


class ImageQuestion:
    """A question about two images of different shapes, with transformers' prompt and logits for it."""

    def __init__(self, model, processor):
        self.images = [noise(150, 100), noise(90, 170)]
        self.text = f"Here is one, {processor.shown}, and after some more words another: {processor.shown}. Why?"
        options = {"text": [self.text], "padding": False, "return_tensors": "pt"}
        if "mm_token_type_ids" in getattr(processor, "model_input_names", ()):
            options["return_mm_token_type_ids"] = True
        try:
            inputs = processor(images=[self.images], **options)  # as `apply_chat_template` gives them
        except ValueError:
            inputs = processor(images=self.images, **options)
        self.prompt = inputs["input_ids"][0].tolist()
        output = model.generate(
            **inputs, max_new_tokens=ANSWER_TOKENS, output_logits=True, return_dict_in_generate=True
        )
        self.logits = torch.cat(output.logits)
        assert self.logits.isfinite().all()
        self.tokenizer = processor.tokenizer


class ImageAnswers:
    """Quartet's answers to an `ImageQuestion`. The prompt is made as the gateway makes it."""

    def __init__(self, folder, question):
        encoder = load_encoder(folder, Role.VISUAL, native_backend())
        placeholders, self.refs, self._embeddings = zip(
            *(encode(encoder, image) for image in question.images), strict=True
        )
        first, *others = question.text.split(family_of(Checkpoint(folder)).card("", 0).image_token)
        text = first + "".join(placeholder + after for placeholder, after in zip(placeholders, others, strict=True))
        self.prompt = question.tokenizer(text)["input_ids"]
        self.engine = Engine(load_decoder(folder, native_backend()), POOL_TOKENS)
        self._expected = question.logits

    def error(self, request_id, refs=None):
        """Asks the question, and returns how far any logit is from transformers'."""
        engine = self.engine
        engine.start(request_id, generation(self.prompt, ANSWER_TOKENS, media=list(refs or self.refs)))
        engine.feed(request_id, [self._embeddings[index] for index in engine.events[request_id][0].wanted])
        engine.run()
        assert engine.answer(request_id)
        return float((torch.stack(engine.logits[request_id]) - self._expected).abs().nan_to_num(torch.inf).max())
