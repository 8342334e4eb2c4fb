"""Compares every causal and image-text-to-text architecture of transformers with Quartet, on a tiny checkpoint.

The prompts are text. `tests/unit/models/test_vision.py` has images.

`python -m tests.sweep.architectures` rewrites the tables in docs/architectures.md. With some model types as arguments,
it says what happens to those.
"""

import logging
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

from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.errors import LoadError
from quartet_server.models.registry import family_of
from tests.support.engine import random_prompt, reference_logits
from tests.support.paths import TOLERANCE, errors_by_path
from tests.support.shrinking import save_shrunk

PAGE = Path(__file__).parents[2] / "docs/architectures.md"
MARK = "<!-- The rest of this page is generated. -->\n"
CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
IMAGE_TEXT = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

EQUAL = "Equal"
REFUSED = "Refused"
NOT_BUILT = "No tiny checkpoint was built"
WRONG = "Wrong"


class Outcome(NamedTuple):
    verdict: str
    detail: str = ""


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
        folder = Path(name)
        try:
            model = save_shrunk(folder, transformers.AutoConfig.for_model(model_type))
            assert reference_logits(model, random_prompt(70), [0]).isfinite().all()
        except Exception as error:
            return Outcome(NOT_BUILT, repr(error))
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
    """Yields each model type with its outcome."""
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        yield from zip(model_types, pool.map(try_architecture, model_types), strict=True)


def counted_types():
    return sorted(filter(is_counted, {*CAUSAL, *IMAGE_TEXT}))


def tables(outcomes):
    lines = []
    groups = {"Causal language models": CAUSAL.keys(), "Other image-text-to-text models": IMAGE_TEXT.keys() - CAUSAL}
    for title, model_types in groups.items():
        by_verdict = defaultdict(list)
        for model_type in sorted(model_types & outcomes.keys()):
            by_verdict[outcomes[model_type].verdict].append(f"`{model_type}`")
        lines += ["", f"## {title}", "", "| Outcome | Count | `model_type` |", "|---|---|---|"]
        for verdict in filter(by_verdict.get, (EQUAL, REFUSED, NOT_BUILT, WRONG)):
            lines.append(f"| {verdict} | {len(by_verdict[verdict])} | {', '.join(by_verdict[verdict])} |")
    return "\n".join(lines) + "\n"


def main():
    logging.basicConfig(level=logging.ERROR)
    outcomes = {}
    for model_type, outcome in sweep(sys.argv[1:] or counted_types()):
        print(f"{model_type}: {outcome.verdict}. {outcome.detail}", flush=True)
        outcomes[model_type] = outcome
    if not sys.argv[1:]:
        PAGE.write_text(PAGE.read_text().partition(MARK)[0] + MARK + tables(outcomes))


if __name__ == "__main__":
    main()
