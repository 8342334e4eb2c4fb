"""Runs a model's towers through its own forward pass, which is stopped at its language model's door."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NoReturn

from torch import Tensor, nn

from quartet_server.kernels.backend import Backend
from quartet_server.models.errors import LoadError
from quartet_server.models.generic import stand_ins
from quartet_server.models.generic.assembly import Assembly, Layout
from quartet_server.models.generic.skeleton import build_skeleton, remove_modules, text_modules_of, towers_of
from quartet_server.models.generic.stored import StoredTensors
from quartet_server.models.sharding import Sharder
from quartet_server.models.weights import Weights


class _ReachedError(Exception):
    """Ends a forward pass at the language model. Its argument is what that was given."""


def _stop(_: nn.Module, __: object, arguments: dict[str, Any]) -> NoReturn:
    raise _ReachedError(arguments)


def audio_modules(model: Any) -> list[str]:
    """Returns the names of the modules that only sound needs."""
    config = model.config
    if getattr(config, "audio_token_id", None) is not None and getattr(config, "image_token_id", None) is None:
        return towers_of(model)
    return [name for name in towers_of(model) if "audio" in name]


def image_modules(model: Any) -> list[str]:
    """Returns the names of the modules that neither text nor sound needs."""
    for_sound = audio_modules(model)
    return [name for name in towers_of(model) if name not in for_sound]


def given_to_language_model(model: Any, inputs: Mapping[str, Tensor], backend: Backend) -> dict[str, Any]:
    """Runs a model from `load_towers` on a processor's inputs, and returns its language model's arguments."""
    placed = {
        name: tensor.to(backend.device, backend.dtype if tensor.is_floating_point() else None)
        for name, tensor in inputs.items()
    }
    try:
        model(**placed, use_cache=False)
    except _ReachedError as reached:
        given: dict[str, Any] = reached.args[0]
        return given
    raise LoadError(f"{type(model).__name__} does not call its language model.")


def load_towers(weights: Weights, *, for_sound: bool = False) -> Any:
    """Returns the model with the weights of one kind of tower. Its language model has stand-ins, and stops any pass."""
    model = build_skeleton(weights.checkpoint.config, paged=False)
    tensors = StoredTensors(weights.checkpoint, model)
    name, *heads = text_modules_of(model)
    language_model = model.get_submodule(name)
    remove_modules(model, [*heads, name, *(image_modules if for_sound else audio_modules)(model)])
    Assembly(model, tensors, weights.sharder, Layout()).run(is_tower=True)
    _put_stand_in(model, name, language_model)
    return model


def stand_in_model(config: Any) -> Any:
    """Returns a model like that of `load_towers`, but with no weights at all. It runs only if it is given no media."""
    model = build_skeleton(config, paged=False)
    name, *_ = text_modules_of(model)
    language_model = model.get_submodule(name)
    remove_modules(model, [name])
    _put_stand_in(model, name, language_model)
    return model


def _put_stand_in(model: Any, name: str, language_model: Any) -> None:
    layers = [path for path, module in language_model.named_modules() if isinstance(module, nn.ModuleList)]
    remove_modules(language_model, [path for path in layers if not any(map(partial(_is_inside, path), layers))])
    alone = Sharder(stand_ins.StandInBackend(), stand_ins.StandInGroup(1))
    Assembly(language_model, stand_ins.StandInTensors(language_model), alone, Layout()).run()
    language_model.register_forward_pre_hook(_stop, with_kwargs=True)
    parent, _, attribute = name.rpartition(".")
    model.get_submodule(parent).__dict__[attribute] = language_model  # not as a child, so that it is not counted


def _is_inside(path: str, outer: str) -> bool:
    return path.startswith(f"{outer}.")
