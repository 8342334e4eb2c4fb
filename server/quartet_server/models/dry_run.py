"""Finds what would stop a decoder on the generic path, from its config alone, before any weight is downloaded."""

import copy
import logging
from typing import Any

import torch
import transformers

from quartet_server.models.checkpoint import LoadError
from quartet_server.models.generic import PAGED_ATTENTION, KvShapeRecorder

log = logging.getLogger(__name__)


def check_generic_decoder(config: Any) -> None:
    """Runs one token through the model on the meta device, where tensors have shapes and no memory.

    Raises what a load would: a `LoadError` for attention that is not supported, or an `ImportError`.
    """
    recorder = KvShapeRecorder()
    layers_skipped = False
    try:
        _run_one_token(config, recorder)
        layers_skipped = len(recorder.shapes) != 2 * config.get_text_config().num_hidden_layers
    except (LoadError, ImportError):
        raise
    except Exception as error:  # some layers branch on their values. What they hide is found by the load itself.
        log.debug("The model did not run to its end without weights: %r", error)
    if layers_skipped or len(set(recorder.shapes)) > 1:
        name = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__
        raise LoadError(f"{name} is not supported: its layers do not all keep KV of one shape.")


def _run_one_token(config: Any, recorder: KvShapeRecorder) -> None:
    with torch.device("meta"):
        # With another dtype, transformers would change torch's default for every thread meanwhile.
        model = transformers.AutoModelForCausalLM.from_config(
            copy.deepcopy(config), dtype=torch.float32, attn_implementation=PAGED_ATTENTION, trust_remote_code=False
        )
        zero = torch.zeros(1, 1, dtype=torch.int64)
        model.eval()(input_ids=zero, position_ids=zero, use_cache=False, quartet_pass=recorder)
