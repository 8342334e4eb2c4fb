"""LoRA adapters that peft makes and saves, and peft's own answers with them."""

import copy

import peft
import torch

from quartet_server.models.lora import read_lora
from quartet_server.models.opening import open_checkpoint
from quartet_server.models.registry import family_of
from tests.support.engine import generation, random_prompt
from tests.support.paths import TOLERANCE, error_of


def save_lora(folder, model, seed=0, dtype=torch.float32, size=0.1, **options):
    """Saves an adapter with seeded weights, and returns a copy of the model with that adapter, read back by peft."""
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": "all-linear", **options})
    adapted = peft.get_peft_model(copy.deepcopy(model), config)
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in adapted.named_parameters():
        if "lora_" in name:
            parameter.data = (size * torch.randn(parameter.shape, generator=generator)).to(dtype)
    adapted.save_pretrained(folder)
    return peft.PeftModel.from_pretrained(copy.deepcopy(model), folder).eval().get_base_model()


def read_for(base, folder):
    return read_lora(folder, family_of(open_checkpoint(base)).decoder.adaptable)


@torch.inference_mode()
def load_lora(engine, base, folder):
    """Gives each of an engine's ranks the adapter, and returns its fingerprint."""
    lora = read_for(base, folder)
    for runner in engine.runners:
        runner.adapters[lora.fingerprint] = runner.decoder.backend.adapters.pack(lora.terms)
    return lora.fingerprint


def worst_error_in_one_batch(engine, base, model, adapted, lengths=(70, 3)):
    """Runs prompts for the base and for each adapter together. `adapted` has peft's model for each one's folder."""
    references = {"": model} | {load_lora(engine, base, folder): each for folder, each in adapted.items()}
    requests = [(random_prompt(length), adapter) for length in lengths for adapter in references]
    for request_id, (prompt, adapter) in enumerate(requests):
        engine.start(request_id, generation(prompt, 4, adapter=adapter))
    engine.run()
    errors = []
    for request_id, (prompt, adapter) in enumerate(requests):
        errors.append(error_of(engine, request_id, references[adapter], prompt))
        assert not adapter or error_of(engine, request_id, model, prompt) > 10 * TOLERANCE, "the adapter does nothing"
    return max(errors)
