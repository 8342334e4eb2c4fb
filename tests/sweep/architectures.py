"""Compares every causal and image-text-to-text architecture of transformers with Quartet, on a tiny checkpoint.

Each is given prompts of text, and each image-text-to-text one also a question about two images. The memory that is
predicted for its weights is compared with what they take.

`python -m tests.sweep.architectures` rewrites the tables in docs/architectures.md. With some model types as arguments,
it says what happens to those.
"""

import logging
import os
import sys
import tempfile
import traceback
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from transformers.models.auto import modeling_auto

from quartet_server.contract.roles import Role
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.errors import LoadError
from quartet_server.models.failures import missing_package
from quartet_server.models.registry import family_of
from tests.support.engine import random_prompt, reference_logits
from tests.support.held_memory import mispredictions, predicted_and_held
from tests.support.image_paths import ImageAnswers, ImageQuestion
from tests.support.paths import TOLERANCE, errors_by_path
from tests.support.shrinking import save_shrunk
from tests.support.vision import save_vision_model

PAGE = Path(__file__).parents[2] / "docs/architectures.md"
MARK = "<!-- The rest of this page is generated. -->\n"
CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
IMAGE_TEXT = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

CAUSAL_TITLE = "Causal language models"
IMAGE_TEXT_TITLE = "Image-text-to-text models"
PACKAGE_TITLE = "Image-text-to-text models that need torchvision or timm"

EQUAL = "Equal"
TEXT_ALONE = "Served for text alone"
IMAGES_UNTRIED = "Equal for text, but no tiny processor was built"
REFUSED = "Refused"
NOT_BUILT = "No tiny checkpoint was built"
WRONG = "Wrong"


class Outcome(NamedTuple):
    verdict: str
    detail: str = ""


class Finding(NamedTuple):
    """All that is found of one architecture."""

    text: Outcome
    weight_bytes: dict[str, tuple[int, int]]
    """The predicted and the held bytes of each role, if the model is served."""
    with_images: Outcome | None = None
    """It is equal only if the text's is too."""
    needs_package: bool = False
    """Whether its tower or its image processor needs torchvision or timm."""

    @property
    def overall(self):
        return self.with_images or self.text


def is_counted(model_type):
    """Tells whether an architecture supports transformers' attention backends, or keeps a recurrent state."""
    model_class = getattr(transformers, CAUSAL.get(model_type) or IMAGE_TEXT[model_type])
    source = Path(sys.modules[model_class.__module__].__file__).read_text()
    return model_class._supports_attention_backend or "update_conv_state" in source


def try_architecture(model_type):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name) / "with a processor"
        model = processor = None
        failures = []
        if model_type in IMAGE_TEXT:
            try:
                model, processor = save_vision_model(folder, model_type)
            except Exception as error:
                failures.append(error)
        try:
            if model is None:
                folder = Path(name) / "without"
                model = save_shrunk(folder, transformers.AutoConfig.for_model(model_type))
            assert reference_logits(model, random_prompt(70), [0]).isfinite().all()
        except Exception as error:
            failures.append(error)
            text = (model and try_refusal(folder)) or Outcome(NOT_BUILT, repr(error))
        else:
            text = try_text(folder, model)
        weight_bytes = predicted_and_held(folder) if text.verdict == EQUAL else {}
        if model_type not in IMAGE_TEXT:
            return Finding(text, weight_bytes)
        needs_package = any(missing_package(error) in ("torchvision", "timm") for error in failures)
        if text.verdict != EQUAL:
            with_images = text
        elif needs_package:
            with_images = Outcome(TEXT_ALONE, repr(*failures))
        else:
            with_images = try_images(folder, model, processor, failures)
        return Finding(text, weight_bytes, with_images, needs_package)


def try_refusal(folder):
    """A checkpoint that transformers cannot run on text alone has no reference, but a refusal needs none."""
    try:
        family_of(Checkpoint(folder))
    except LoadError as error:
        return Outcome(REFUSED, f"{error} {error.__cause__!r}")
    except Exception:
        return Outcome(WRONG, traceback.format_exc())
    return None


def try_images(folder, model, processor, failures):
    """`failures` has the error for which there is no processor, if there is none."""
    family = family_of(Checkpoint(folder))
    if Role.VISUAL not in family.encoders:
        if "image" not in model.input_modalities:
            return Outcome(TEXT_ALONE, "It has no tower.")
        notes = [note for note in family.decoder.notes if note.startswith("It takes no images")]
        if not notes:
            return Outcome(WRONG, "It takes no images, and does not say so.")
        if processor or "processor" not in notes[0]:
            return Outcome(TEXT_ALONE, notes[0])
    if processor is None:
        return Outcome(IMAGES_UNTRIED, repr(*failures))
    try:
        question = ImageQuestion(model, processor)
    except Exception as error:
        return Outcome(IMAGES_UNTRIED, repr(error))
    try:
        answers = ImageAnswers(folder, question)
        errors = {"cold": answers.error(0), "from the prefix cache": answers.error(1)}
    except BaseException:
        return Outcome(WRONG, traceback.format_exc())
    return Outcome(EQUAL) if max(errors.values()) < TOLERANCE else Outcome(WRONG, f"With images: {errors}")


def try_text(folder, model):
    try:
        family = family_of(Checkpoint(folder))
        if not family.decoder or family.decoder.cross_attention_tokens:
            return Outcome(REFUSED, "It is served for another task.")
        errors = errors_by_path(folder, model, two_ranks=2 in family.decoder.tensor_parallel_sizes)
    except LoadError as error:
        return Outcome(REFUSED, f"{error} {error.__cause__!r}")
    except BaseException:
        return Outcome(WRONG, traceback.format_exc())
    if max(errors.values()) < TOLERANCE:
        return Outcome(EQUAL)
    prompt = random_prompt(230)
    rounding = (
        (reference_logits(model, prompt, [5] * 4) - reference_logits(model.double(), prompt, [5] * 4)).abs().max()
    )
    if rounding >= TOLERANCE:
        return Outcome(NOT_BUILT, f"transformers' own logits differ by {rounding:.3f} between float32 and float64.")
    return Outcome(WRONG, str(errors))


def sweep(model_types):
    """Yields each model type with what is found of it. `SWEEP_PROCESSES` says how many are tried at once."""
    with ProcessPoolExecutor(int(os.environ.get("SWEEP_PROCESSES", "2")), get_context("spawn")) as pool:
        yield from zip(model_types, pool.map(try_architecture, model_types), strict=True)


def counted_types():
    return sorted(filter(is_counted, {*CAUSAL, *IMAGE_TEXT}))


def groups(findings):
    """Returns the outcomes of each group of architectures, by its title. An architecture may be in two."""
    image_text = {name: finding for name, finding in findings.items() if name in IMAGE_TEXT}
    return {
        CAUSAL_TITLE: {name: finding.text for name, finding in findings.items() if name in CAUSAL},
        IMAGE_TEXT_TITLE: {name: found.with_images for name, found in image_text.items() if not found.needs_package},
        PACKAGE_TITLE: {name: found.with_images for name, found in image_text.items() if found.needs_package},
    }


def tables(findings):
    lines = []
    for title, outcomes in groups(findings).items():
        by_verdict = defaultdict(list)
        for model_type in sorted(outcomes):
            by_verdict[outcomes[model_type].verdict].append(f"`{model_type}`")
        lines += ["", f"## {title}", "", "| Outcome | Count | `model_type` |", "|---|---|---|"]
        for verdict in filter(by_verdict.get, (EQUAL, TEXT_ALONE, IMAGES_UNTRIED, REFUSED, NOT_BUILT, WRONG)):
            names = by_verdict[verdict]
            lines.append(f"| {verdict} | {len(names)} of {len(outcomes)} | {', '.join(names)} |")
    missed = [f"`{name}` ({role})" for name in sorted(findings) for role in mispredictions(findings[name].weight_bytes)]
    claim = "For each model that is served above, each role's weights take within 10% of the memory that is predicted"
    lines += ["", "## Memory", "", f"{claim}, but for: {', '.join(missed)}." if missed else f"{claim}."]
    return "\n".join(lines) + "\n"


def main():
    logging.basicConfig(level=logging.ERROR)
    findings = {}
    for model_type, finding in sweep(sys.argv[1:] or counted_types()):
        print(f"{model_type}: {finding.overall.verdict}. {finding.overall.detail}", flush=True)
        for role, (predicted, held) in finding.weight_bytes.items():
            print(f"  {role}: {predicted} bytes of weights are predicted, and {held} are held.")
        findings[model_type] = finding
    if not sys.argv[1:]:
        PAGE.write_text(PAGE.read_text().partition(MARK)[0] + MARK + tables(findings))


if __name__ == "__main__":
    main()
