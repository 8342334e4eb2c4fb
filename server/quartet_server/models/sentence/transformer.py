"""The module that runs one of transformers' models."""

import copy
import importlib
from functools import cached_property
from typing import Any

import torch
import transformers
from tokenizers import normalizers
from torch import Tensor

from quartet_server.kernels.backend import tensor_bytes
from quartet_server.models.cards import load_tokenizer
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.configs import short_context_of
from quartet_server.models.errors import LoadError
from quartet_server.models.generic.skeleton import remove_modules
from quartet_server.models.generic.stored import StoredTensors
from quartet_server.models.sentence.backbone import Backbone, assemble, trace
from quartet_server.models.sentence.heads import CAUSAL_LOGITS, SCORES, SENTENCE, TOKENS, Features
from quartet_server.models.sentence.pipeline import Module, read_object
from quartet_server.models.weights import Weights

_DEFAULT_CONTEXT = 512  # for a model whose files give no limit
_NO_LIMIT = 10**9  # tokenizers write a far larger number than this for none
_PROBE_PADDING = 13

# Early releases of the library named a transformer's settings for its family.
_SETTINGS_FILES = [
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
# For each `transformer_task`: transformers' table of classes, the output that is kept, and the feature that it becomes.
_TASKS = {
    "feature-extraction": ("MODEL_MAPPING", "last_hidden_state", TOKENS),
    "sequence-classification": ("MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING", "logits", SCORES),
    "text-generation": ("MODEL_FOR_CAUSAL_LM_MAPPING", "logits", CAUSAL_LOGITS),
    "any-to-any": ("MODEL_FOR_MULTIMODAL_LM_MAPPING", "logits", CAUSAL_LOGITS),
    "fill-mask": ("MODEL_FOR_MASKED_LM_MAPPING", "logits", TOKENS),
}
# The families with an encoder and a decoder of which the library runs only the encoder.
_ENCODER_CLASSES = {
    "blenderbot": "BlenderbotEncoder",
    "blenderbot-small": "BlenderbotSmallEncoder",
    "longt5": "LongT5EncoderModel",
    "m2m_100": "M2M100Encoder",
    "marian": "MarianEncoder",
    "mt5": "MT5EncoderModel",
    "pegasus": "PegasusEncoder",
    "pegasus_x": "PegasusXEncoder",
    "prophetnet": "ProphetNetEncoder",
    "switch_transformers": "SwitchTransformersEncoderModel",
    "t5": "T5EncoderModel",
    "t5gemma": "T5GemmaEncoderModel",
    "umt5": "UMT5EncoderModel",
}
_HARMLESS_MODEL_OPTIONS = {"dtype", "torch_dtype", "attn_implementation", "add_pooling_layer", "trust_remote_code"}
_TOKENIZER_OPTIONS = {"model_max_length", "truncation_side", "padding_side", "use_fast", "trust_remote_code"}


class Transformer:
    """A Transformer module, as its small files describe it."""

    def __init__(self, module: Module, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.is_listed = not module.defaults
        """Whether sentence-transformers saved the module."""
        self.settings = next(filter(None, map(module.settings, _SETTINGS_FILES)), {})
        self._tokenizer_options = self._options("processor_kwargs", "tokenizer_args", known=_TOKENIZER_OPTIONS)
        self._options("model_kwargs", "model_args", known=_HARMLESS_MODEL_OPTIONS)
        for name in ("query_expansion", "tokenizer_name_or_path"):
            if self.settings.get(name):
                raise LoadError(f"Its Transformer module sets {name}, which is not supported.")
        self.backbone = self._backbone(module.kind)
        self.trace = trace(self.backbone)
        self.held = self.trace.held
        self.vocabulary = self.trace.vocabulary
        text_config = self.backbone.config.get_text_config()
        self.width: int = getattr(text_config, "hidden_size", None) or self.trace.features[self.backbone.feature].size(
            -1
        )
        self.pad_token: int = getattr(text_config, "pad_token_id", None) or 0
        self.prefixes, self.notes = self._tensors_used() if checkpoint.knows_names else (("",), [])

    @property
    def sample_features(self) -> Features:
        return self.trace.features

    def context(self, tokenizer_limit: int | None = None) -> int:
        """Returns the most tokens that are read. Without the tokenizer's limit, that of its config file is used."""
        if tokenizer_limit is None:
            tokenizer_limit = read_object(self.checkpoint.folder / "tokenizer_config.json").get("model_max_length")
        chosen = self._tokenizer_options.get("model_max_length") or self.settings.get("max_seq_length")
        positions = getattr(self.backbone.config.get_text_config(), "max_position_embeddings", None)
        limits = [limit for limit in (tokenizer_limit, positions) if limit and 0 < limit < _NO_LIMIT]
        return self.within_positions(chosen or min(limits, default=_DEFAULT_CONTEXT))

    def within_positions(self, tokens: int) -> int:
        return int(min(tokens, self.trace.positions or tokens))

    def tokenizer(self) -> Any:
        """Returns transformers' tokenizer, with the changes that the module's settings make."""
        tokenizer = load_tokenizer(self.checkpoint)
        tokenizer.truncation_side = self._tokenizer_options.get("truncation_side", tokenizer.truncation_side)
        if self.settings.get("do_lower_case"):
            backend = tokenizer.backend_tokenizer
            backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
        return tokenizer

    def load(self, weights: Weights) -> "LoadedTransformer":
        model = self.backbone.skeleton()
        tensors = StoredTensors(self.checkpoint, model)
        remove_modules(model, self.trace.removed)
        assemble(model, tensors, weights.sharder, self.trace.unpacked)
        return LoadedTransformer(self.backbone, model, self.pad_token, weights)

    def _options(self, name: str, older_name: str, known: set[str] | None = None) -> dict[str, Any]:
        options: dict[str, Any] = self.settings.get(older_name) or self.settings.get(name) or {}
        for option in options.keys() - known if known else ():
            raise LoadError(f"Its Transformer module sets {option} in {name}, which is not supported.")
        return options

    def _backbone(self, kind: str) -> Backbone:
        task = self.settings.get("transformer_task", "feature-extraction")
        if task not in _TASKS:
            raise LoadError(f'Its transformer_task is "{task}". Those that are supported are {", ".join(_TASKS)}.')
        table, output, feature = _TASKS[task]
        config = self._config(task)
        call: dict[str, Any] = {"method": "forward", "method_output_name": output}
        modalities = self.settings.get("modality_config")
        if modalities:
            call = modalities.get("message") or modalities.get("text")
            feature = self.settings.get("module_output_name", feature)
            if not call:
                raise LoadError(f"It takes {', '.join(modalities) or 'nothing'}, and Quartet scores only text.")
        elif kind == "CLIPModel":
            call = {"method": "get_text_features", "method_output_name": "pooler_output"}
            feature = SENTENCE
        keys = call["method_output_name"] or ()
        return Backbone(
            model_class=_model_class(config, table),
            config=config,
            config_json=config.to_json_string(),
            method=call["method"],
            output=(keys,) if isinstance(keys, str) else tuple(keys),
            feature=feature,
        )

    def _config(self, task: str) -> Any:
        config = copy.deepcopy(self.checkpoint.config)
        changes = self._options("config_kwargs", "config_args")
        if changes:
            changes = changes | {"trust_remote_code": False}
            config = transformers.AutoConfig.from_pretrained(self.checkpoint.folder, **changes)
        text_config = config.get_text_config()
        config.use_cache = text_config.use_cache = False
        if task == "feature-extraction" and config.model_type == "t5gemma":
            config.is_encoder_decoder = False
        if task == "sequence-classification" and getattr(text_config, "pad_token_id", None) is None:
            end = getattr(text_config, "eos_token_id", None)  # a decoder finds its last token by the padding
            text_config.pad_token_id = end[0] if isinstance(end, list) else end
        return config

    def _tensors_used(self) -> tuple[tuple[str, ...], list[str]]:
        """Returns the prefixes of the tensors that the model is made from, and a note on any tower that is left out."""
        model = self.backbone.skeleton()
        tensors = StoredTensors(self.checkpoint, model)
        remove_modules(model, self.trace.removed)
        towers = [name for name in self.trace.removed if name != "pooler"]
        notes = [f"It scores only text, so it is served without {' and '.join(towers)}."] if towers else []
        return tensors.prefixes_of(model.state_dict()), notes


def _model_class(config: Any, table: str) -> Any:
    if table == "MODEL_MAPPING" and config.model_type in _ENCODER_CLASSES:
        modeling = importlib.import_module(type(config).__module__.replace(".configuration_", ".modeling_"))
        return getattr(modeling, _ENCODER_CLASSES[config.model_type])
    classes = getattr(transformers, table).get(type(config), None)
    if classes is None:
        raise LoadError(f'transformers has no model of the family "{config.model_type}" for this task.')
    if not isinstance(classes, tuple | list):
        return classes
    return next((each for each in classes if each.__name__ in (config.architectures or ())), classes[0])


class LoadedTransformer:
    """transformers' own model, on the backend's matrices."""

    def __init__(self, backbone: Backbone, model: Any, pad_token: int, weights: Weights) -> None:
        self.weight_bytes = tensor_bytes(model)
        self._backbone = backbone
        self._model = model
        self._pad_token = pad_token
        self._backend = weights.backend

    def __call__(self, ids: Tensor, types: Tensor, mask: Tensor) -> list[Features]:
        if len(ids) == 1 or self._ignores_padding:
            return self._backbone.run(self._model, ids, types, mask)
        alone = [(slice(index, index + 1), slice(length)) for index, length in enumerate(mask.sum(1).tolist())]
        return [self._backbone.run(self._model, ids[own], types[own], mask[own])[0] for own in alone]

    @cached_property
    def _ignores_padding(self) -> bool:
        """Tells whether an input's numbers stay the same when it is padded. FNet's and ConvBERT's, for two, do not.

        It is found in the first batch, and not in the load, whose thread may not compute.
        """
        backbone = self._backbone
        if short_context_of(backbone.config.get_text_config()):  # LongRoPE goes by the batch's longest input
            return False
        ids = backbone.sample_ids().to(self._backend.device)

        def output(padding: int) -> Tensor:
            padded = torch.nn.functional.pad(ids, (0, padding), value=self._pad_token)
            mask = torch.nn.functional.pad(torch.ones_like(ids), (0, padding))
            kept: Tensor = backbone.run(self._model, padded, torch.zeros_like(padded), mask)[0][backbone.feature]
            return kept.float()

        alone = output(0)
        padded = output(_PROBE_PADDING)
        rounding = 1e-4 if self._backend.dtype == torch.float32 else 5e-2
        return alone.shape == padded.shape and bool((alone - padded).norm() <= rounding * alone.norm().clamp(min=1))
