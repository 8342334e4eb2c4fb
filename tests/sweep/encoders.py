"""Compares transformers' text encoders with sentence-transformers, as embedders and as rerankers, on tiny checkpoints.

`python -m tests.sweep.encoders` says what happens to each. With some model types as arguments, it tries only those.
"""

import logging
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers.models.auto import modeling_auto

from quartet_server.kernels.choice import select_backend
from quartet_server.models.errors import LoadError
from tests.support.scorers import InProcess, save_tokenizer
from tests.support.shrinking import shrink

EQUAL = "Equal"
REFUSED = "Refused"
NOT_BUILT = "No tiny checkpoint was built"
WRONG = "Wrong"
TOLERANCE = 1e-3
TEXTS = ["Cats purr.", "Tax law is long, and few read it.", "Words " * 14]
QUERY = "cats"

_ENCODER_DECODERS = ("bart", "longt5", "m2m_100", "marian", "mt5", "pegasus", "switch_transformers", "t5gemma", "umt5")
_DECODERS = ("deepseek_v3", "gemma2", "gemma3_text", "gpt2", "lfm2", "llama", "mistral", "qwen2", "qwen3", "qwen3_moe")
_OTHERS = ("bert-generation", "canine", "embedding_gemma2_text", "splinter", "t5", "xlnet")
MODEL_TYPES = sorted({*modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, *_ENCODER_DECODERS, *_DECODERS, *_OTHERS})

# The sizes that only encoders name so.
_SIZES = {"dim": 64, "hidden_dim": 48, "emb_dim": 64, "d_ff": 48, "d_inner": 48, "d_kv": 16, "d_head": 16}
_SIZES |= {"pooler_hidden_size": 64, "input_embedding_size": 32, "output_embedding_size": 32, "num_decoder_layers": 2}
_SIZES |= {"entity_emb_size": 16, "true_hidden_size": 32, "intra_bottleneck_size": 32}
_SETTINGS = {"is_decoder": False, "pad_token_id": 0, "eos_token_id": 2, "decoder_start_token_id": 0}
_SPECIAL = {
    "esm": {"vocab_size": 320, "mask_token_id": 4},
    "flaubert": {"mask_token_id": 4},
    "funnel": {"block_sizes": [1, 1], "block_repeats": [1, 1], "architectures": ["FunnelModel"]},
    "longformer": {"attention_window": 8},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "t5": {"decoder_start_token_id": 0},
}


def save_backbone(folder, model_type, auto, **changes):
    """Saves a tiny model with large seeded weights, and a tokenizer."""
    values = shrink(transformers.AutoConfig.for_model(model_type).to_dict())
    values |= {name: value for name, value in (_SIZES | _SETTINGS).items() if name in values}
    if model_type == "funnel":
        values.pop("num_hidden_layers", None)
    if model_type == "t5gemma":
        values |= {half: shrink(values[half]) for half in ("encoder", "decoder")}
    config = transformers.CONFIG_MAPPING[model_type].from_dict(values | _SPECIAL.get(model_type, {}))
    config.update(changes)
    with torch.device("meta"):
        size = auto.from_config(config).num_parameters()
    if size > 50_000_000:
        raise ValueError(f"It still has {size} weights.")
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32)
    for parameter in filter(torch.is_floating_point, model.parameters()):
        if parameter.ndim > 1:
            parameter.data.normal_(0, 0.125)
        else:
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    names = ["input_ids", "attention_mask", *["token_type_ids"] * (getattr(config, "type_vocab_size", 0) > 1)]
    save_tokenizer(folder, model_input_names=names)


def _save_reference(folder, model_type, task):
    """Saves a model as the library does. Returns the library's numbers for each text alone, as read back."""
    from sentence_transformers import CrossEncoder, SentenceTransformer

    if task == "embed":
        save_backbone(folder / "plain", model_type, transformers.AutoModel)
    else:
        save_backbone(folder / "plain", model_type, transformers.AutoModelForSequenceClassification, num_labels=1)
    library_class = SentenceTransformer if task == "embed" else CrossEncoder
    library_class(str(folder / "plain"), device="cpu", local_files_only=True).save(str(folder), create_model_card=False)
    reference = library_class(str(folder), device="cpu", local_files_only=True)
    if task == "embed":
        return reference.encode(TEXTS, batch_size=1)
    return reference.predict([(QUERY, text) for text in TEXTS], batch_size=1, activation_fn=torch.nn.Identity())


def try_encoder(model_type, task):
    """Returns the verdict, and what led to it."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        try:
            expected = _save_reference(folder, model_type, task)
            assert np.ptp(expected, axis=0).max() > 3 * TOLERANCE, "The texts make no difference."
        except Exception as error:
            return NOT_BUILT, repr(error)[:200]
        try:
            ours = InProcess(folder, backend=select_backend(torch.device("cpu"), None, torch.float32, None))
            actual = ours.embed(TEXTS) if task == "embed" else ours.rerank(QUERY, TEXTS, raw_scores=True)
            error = np.abs(actual - expected).max()
        except LoadError as error:
            return REFUSED, f"{error} {error.__cause__!r}"
        except Exception:
            return WRONG, traceback.format_exc()
    return EQUAL if error < TOLERANCE else WRONG, f"{error:.1e}"


def sweep(model_types):
    """Yields each model type and task, with the verdict and what led to it."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for model_type in model_types:
        yield model_type, "embed", *try_encoder(model_type, "embed")
        if model_type in modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES:
            yield model_type, "rerank", *try_encoder(model_type, "rerank")


def main():
    logging.basicConfig(level=logging.ERROR)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    counts = Counter()
    for model_type, task, verdict, detail in sweep(sys.argv[1:] or MODEL_TYPES):
        print(f"{model_type}, {task}: {verdict}. {detail}", flush=True)
        counts[task, verdict] += 1
    for (task, verdict), count in sorted(counts.items()):
        print(f"{task}: {verdict}: {count}")


if __name__ == "__main__":
    main()
