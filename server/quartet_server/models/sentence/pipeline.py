"""Reads which modules sentence-transformers puts a text through, for each kind of input."""

import ast
import json
from pathlib import Path
from typing import Any, NamedTuple

from quartet_server.models.errors import DamagedCheckpointError, LoadError
from quartet_server.models.failures import NEEDS_REMOTE_CODE

SETTINGS_FILE = "config_sentence_transformers.json"
MODULES_FILE = "modules.json"
TRANSFORMERS = ("Transformer", "CLIPModel")
STATIC = "StaticEmbedding"

_ROUTERS = ("Router", "Asym")
_OTHER_OUTPUTS = {
    "SparseEncoder": "a sparse vector",
    "MultiVectorEncoder": "a vector for each token",
    "ColBERT": "a vector for each token",
}


class Module(NamedTuple):
    """One of sentence-transformers' modules."""

    kind: str
    folder: Path
    defaults: tuple[tuple[str, object], ...] = ()
    """The settings of a module that the checkpoint does not list, and that has no files."""

    def settings(self, file_name: str = "config.json") -> dict[str, Any]:
        return dict(self.defaults) if self.defaults else read_object(self.folder / file_name)


Pipeline = tuple[Module, ...]


def read_object(file: Path) -> dict[str, Any]:
    """Returns a JSON file's object, which is empty if there is no such file."""
    values = _read_json(file) if file.is_file() else {}
    if not isinstance(values, dict):
        raise DamagedCheckpointError(f"{file} is damaged: it is not a JSON object.")
    return values


def _read_json(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except ValueError as error:
        raise DamagedCheckpointError(f"{file} is damaged: it is not JSON.") from error


def read_pipelines(folder: Path) -> dict[str, Pipeline]:
    """Returns the modules for each `input_type` that the model takes, and under "" for a request that names none.

    It is empty for a folder that sentence-transformers did not save.
    """
    if not (folder / MODULES_FILE).is_file():
        return {}
    model_type = read_object(folder / SETTINGS_FILE).get("model_type")
    if model_type in _OTHER_OUTPUTS:
        raise LoadError(
            f"It is a {model_type}, which gives {_OTHER_OUTPUTS[model_type]}. Quartet gives one dense vector for each "
            "text. Use a SentenceTransformer or a CrossEncoder."
        )
    try:
        modules = [_module(entry["type"], folder, entry["path"]) for entry in _read_json(folder / MODULES_FILE)]
        input_types = dict.fromkeys(["", "query", "document", *_route_names(modules)])
        routed = {input_type: _follow(modules, input_type) for input_type in input_types}
    except (KeyError, TypeError, AttributeError, IndexError, ValueError, SyntaxError, RecursionError) as error:
        raise LoadError(
            f"Its {MODULES_FILE}, or a Router's config, is not as sentence-transformers writes it."
        ) from error
    pipelines = {input_type: modules for input_type, modules in routed.items() if modules}
    if not pipelines:
        raise LoadError(f"Its {MODULES_FILE} has no module that takes a text.")
    for first, *_ in pipelines.values():
        if first.kind not in (*TRANSFORMERS, STATIC):
            raise LoadError(
                f"Its first sentence-transformers module is {first.kind}, which is not supported. "
                f"Use a model that begins with a Transformer or a {STATIC}."
            )
    return pipelines


def _module(class_path: str, parent: Path, path: str) -> Module:
    if not class_path.startswith("sentence_transformers."):
        raise LoadError(f"Its module {class_path} is not part of sentence-transformers. {NEEDS_REMOTE_CODE}")
    if Path(path).is_absolute() or ".." in Path(path).parts:
        raise LoadError(f"Its module {class_path} is in {path}, which is outside the model's folder.")
    return Module(class_path.rpartition(".")[2], parent / path)


class _Router:
    """A module that sends each kind of input through modules of its own."""

    def __init__(self, module: Module) -> None:
        config = module.settings("router_config.json") or module.settings()
        parameters = config["parameters"]
        self.routes = {
            route: [_module(config["types"][name], module.folder, name) for name in names]
            for route, names in config["structure"].items()
        }
        mappings = parameters.get("route_mappings") or {}
        self.mappings = {ast.literal_eval(key): route for key, route in mappings.items()}
        """The route for a task and a modality. Either may be None, for any."""
        first_route = next(iter(self.routes)) if parameters.get("allow_empty_key", True) else None
        self._default_route = parameters.get("default_route") or first_route

    def modules_for(self, input_type: str) -> list[Module] | None:
        task = input_type or None
        keys = [(task, "text"), (task, None), (None, "text"), (None, None)]
        mapped = [self.mappings[key] for key in keys if key in self.mappings]
        candidates = [*mapped, task, "text", None if task else self._default_route]
        return next((self.routes[route] for route in candidates if route in self.routes), None)


def _route_names(modules: list[Module]) -> list[str]:
    names = []
    for router in (_Router(module) for module in modules if module.kind in _ROUTERS):
        names += [*router.routes, *(task for task, _ in router.mappings if task)]
        names += [name for route in router.routes.values() for name in _route_names(route)]
    return names


def _follow(modules: list[Module], input_type: str) -> Pipeline | None:
    """Returns the modules with each router replaced by its route, or None if one has no route for this input."""
    followed: list[Module] = []
    for module in modules:
        if module.kind not in _ROUTERS:
            followed.append(module)
            continue
        route = _Router(module).modules_for(input_type)
        inner = None if route is None else _follow(route, input_type)
        if inner is None:
            return None
        followed += inner
    return tuple(followed)
