"""Builds transformers' model for a scorer, and judges it by a pass on stand-ins for its weights."""

import copy
import inspect
import logging
from collections.abc import Collection, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from quartet_server.models.errors import LoadError
from quartet_server.models.family import HeldTensor
from quartet_server.models.generic import stand_ins
from quartet_server.models.generic.assembly import Assembly, Layout, Tensors
from quartet_server.models.generic.latent import has_latent
from quartet_server.models.generic.skeleton import remove_modules
from quartet_server.models.sentence.heads import CAUSAL_LOGITS, LAYERS, Features
from quartet_server.models.sharding import Sharder

log = logging.getLogger(__name__)

_SAMPLE_IDS = list(range(4, 13))
_SEGMENTED_FAMILIES = ("xlnet", "funnel")  # they tell a pair's texts apart, though they have no table of token types


@dataclass(frozen=True)
class Backbone:
    """Which of transformers' models is run, and which of its outputs is kept."""

    model_class: Any
    config: Any = field(compare=False)
    config_json: str
    """What tells two configs apart."""
    method: str
    output: tuple[str | int, ...]
    """The keys that lead from the method's result to the tensor that is kept."""
    feature: str
    """The name under which the next modules find that tensor."""

    def skeleton(self) -> Any:
        """Returns the model with its weights on the meta device. The buffers that it computes itself are real."""
        with torch.device("meta"):
            model = self.model_class(copy.deepcopy(self.config))
        for name, buffer in model.named_non_persistent_buffers():
            path, _, buffer_name = name.rpartition(".")
            setattr(model.get_submodule(path), buffer_name, torch.empty_like(buffer, device="cpu"))
        for module in model.modules():
            for parameter in module.parameters(recurse=False):
                parameter._is_hf_initialized = True
            if has_latent(module):
                module.kv_b_proj.__class__ = _ExpandingLinear
        model.initialize_weights()
        return model.eval().requires_grad_(False)

    def sample_ids(self) -> Tensor:
        """Returns an input that any model takes. Some classifiers look for their end token."""
        end = getattr(self.config, "eos_token_id", None)
        has_end = isinstance(end, int) and end < getattr(self.config, "vocab_size", 0)
        return torch.tensor([[*_SAMPLE_IDS, end] if has_end else _SAMPLE_IDS])

    def run(self, model: Any, ids: Tensor, types: Tensor, mask: Tensor) -> list[Features]:
        """Returns each input's features. The arguments are [inputs, tokens], padded at the end."""
        method = model if self.method == "forward" else getattr(model, self.method)
        options: dict[str, Any] = {"token_type_ids": types} if takes_token_types(model) else {}
        if "hidden_states" in self.output:
            options["output_hidden_states"] = True
        lengths = mask.sum(1)

        def last_rows(_: object, arguments: tuple[Tensor]) -> Tensor:
            return arguments[0][torch.arange(len(ids), device=ids.device), lengths - 1][:, None]

        with ExitStack() as hooks:
            if self.feature == CAUSAL_LOGITS:
                hooks.enter_context(model.get_output_embeddings().register_forward_pre_hook(last_rows))
            result = method(input_ids=ids, attention_mask=mask, return_dict=True, **options)
        kept = result
        for key in self.output:
            kept = kept[key]
        layers = result.get("hidden_states") if self.config.output_hidden_states else None
        features = []
        for index, length in enumerate(lengths.tolist()):
            own = {self.feature: kept[index, :length] if kept.ndim == 3 else kept[index]}
            features.append(own | {LAYERS: [layer[index, :length] for layer in layers]} if layers else own)
        return features


class _ExpandingLinear(nn.Linear):
    """An `Assembly` leaves this class alone. It would otherwise prepare latent attention for a paged cache."""


def takes_token_types(model: Any) -> bool:
    has_types = getattr(model.config, "type_vocab_size", 0) > 1 or model.config.model_type in _SEGMENTED_FAMILIES
    return has_types and "token_type_ids" in inspect.signature(model.forward).parameters


@dataclass(frozen=True)
class Trace:
    """What a pass on stand-ins has shown of a model."""

    removed: list[str]
    """The modules that the kept output does not need."""
    unpacked: Collection[str]
    """The layers whose weights the model reads itself."""
    held: Sequence[HeldTensor]
    features: Features
    """Those of the sample input. Only their shapes mean anything."""
    vocabulary: int
    positions: int | None
    """The most tokens that its table of positions has room for, if it has one."""


def assemble(model: Any, tensors: Tensors, sharder: Sharder, unpacked: Collection[str]) -> None:
    """Fills a skeleton. Of its tables, only that of the tokens becomes a matrix."""
    tokens = _token_table(model)
    other_tables = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Embedding) and module.weight.shape != tokens.weight.shape
    ]
    can_pack_tokens = isinstance(tokens, nn.Embedding) and _input_embeddings(model) is tokens
    Assembly(model, tensors, sharder, Layout(unpacked={*unpacked, *other_tables})).run(is_tower=not can_pack_tokens)


def _input_embeddings(model: Any) -> Any:
    try:
        return model.get_input_embeddings()
    except NotImplementedError:
        return None


def _token_table(model: Any) -> Any:
    """A model of several towers, such as CLIP, has no input embeddings itself, and its text tower has."""
    text_config = model.config.get_text_config()
    for candidate in (model, *(tower for tower in _towers(model).values() if tower.config is text_config)):
        if _input_embeddings(candidate) is not None:
            return _input_embeddings(candidate)
    raise LoadError(f"{type(model).__name__} is not supported: it has no table of tokens.")


@lru_cache(64)
def trace(backbone: Backbone) -> Trace:
    """Traces a model, or says why it cannot be served. A model is described when it is judged, inspected and loaded."""
    try:
        if "pooler_output" not in backbone.output:
            with suppress(TypeError, AttributeError):  # some models run their pooler without asking if it is there
                return _trace(backbone, without_pooler=True)
        return _trace(backbone, without_pooler=False)
    except (LoadError, ImportError):
        raise
    except Exception as error:
        log.info("The model does not run on token ids.", exc_info=True)
        raise LoadError(
            f"{backbone.model_class.__name__} cannot score texts with this config.json: it needs more than a text's "
            "tokens, or its sizes do not fit together. Use a model that reads text alone."
        ) from error


@torch.inference_mode()
def _trace(backbone: Backbone, without_pooler: bool) -> Trace:
    model = backbone.skeleton()
    removed = ["pooler"] if without_pooler and getattr(model, "pooler", None) is not None else []
    remove_modules(model, removed)
    vocabulary = len(_token_table(model).weight)
    positions = _table_positions(model)
    sharder = Sharder(stand_ins.StandInBackend(), stand_ins.StandInGroup(1))
    assemble(model, stand_ins.StandInTensors(model), sharder, ())

    called: set[nn.Module] = set()
    for module in model.modules():
        module.register_forward_pre_hook(lambda module, _: called.add(module))
    ids = backbone.sample_ids()
    (features,) = backbone.run(model, ids, torch.zeros_like(ids), torch.ones_like(ids))
    idle_towers = [name for name, tower in _towers(model).items() if called.isdisjoint(tower.modules())]
    remove_modules(model, idle_towers)

    modules = dict(model.named_modules(remove_duplicate=False))
    unpacked = {name for name, module in modules.items() if _is_read_directly(module)}
    return Trace([*removed, *idle_towers], unpacked, _held_tensors(model), features, vocabulary, positions)


def _towers(model: Any) -> dict[str, Any]:
    """Returns the outermost models within a model that have a config of their own."""
    towers: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        is_tower = isinstance(module, transformers.PreTrainedModel) and module.config is not model.config
        if is_tower and not any(name.startswith(f"{outer}.") for outer in towers):
            towers[name] = module
    return towers


def _table_positions(model: Any) -> int | None:
    """Some families, such as RoBERTa, number their positions from after the padding token's."""
    for name, module in model.named_modules():
        if name.endswith("embeddings.position_embeddings") and isinstance(module, nn.Embedding):
            return module.num_embeddings - (0 if module.padding_idx is None else module.padding_idx + 1)
    return None


def _is_read_directly(module: nn.Module) -> bool:
    return any(getattr(module.__dict__.get(name), "was_used", False) for name in ("weight", "bias"))


def _held_tensors(model: nn.Module) -> list[HeldTensor]:
    tensors = [*model.named_parameters(), *model.named_buffers()]
    held = [HeldTensor(name, tensor.numel(), False) for name, tensor in tensors]
    for module in model.modules():
        if isinstance(module, stand_ins.StandInMatrix):
            size = module.outputs * module.inputs
            held.append(HeldTensor(module.names[0], size, not _is_read_directly(module)))
        elif isinstance(module, stand_ins.StandInMatrices):
            matrix = module.matrix
            held.append(HeldTensor(matrix.names[0], module.count * matrix.outputs * matrix.inputs, True))
    return held
