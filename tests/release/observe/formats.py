"""The formats that pass between releases: the pods' settings and reports, and the rollout in a resource's Secret.

Only this file imports Quartet's own classes, since no command prints their schemas.
"""

import importlib
import json

from pydantic import BaseModel

from quartet_server.contract.report import MemoryOrder, MemoryResult, WorkerReport
from quartet_server.contract.settings import GatewaySettings, WorkerSettings


def _rollout_class():
    """Finds the class by the fields that are stored, since its name differs between releases."""
    module = importlib.import_module("quartet_operator.kube.rollout")
    models = [member for member in vars(module).values() if isinstance(member, type) and issubclass(member, BaseModel)]
    [stored] = [model for model in models if {"current", "good"} <= model.model_fields.keys()]
    return stored


CLASSES = {
    "gateway settings": GatewaySettings,
    "worker settings": WorkerSettings,
    "worker report": WorkerReport,
    "memory order": MemoryOrder,
    "memory result": MemoryResult,
    "stored rollout": _rollout_class(),
}


def schemas():
    return {name: model.model_json_schema() for name, model in CLASSES.items()}


def settings_format(config_map_name):
    return "gateway settings" if config_map_name.endswith("-gateway") else "worker settings"


def reopen(format_name, document, **options):
    """Reads a document as this Quartet does, and returns what it then holds."""
    opened = CLASSES[format_name].model_validate_json(json.dumps(document))
    return json.loads(opened.model_dump_json(by_alias=True, **options))


def stored_rollout(spec):
    """Returns what the operator keeps under `rollout` in the Secret, when a change to `spec` has been rolled back.

    In that state every field is set. The upgrade test reads one that a running operator wrote.
    """
    images = {"cpu": "server:1-cpu", "cuda": "server:1-cuda", "pull_policy": "Always", "pull_secrets": ["registry"]}
    good = {"spec": spec, "images": images, "epoch": 2}
    rollout = {
        "current": good,
        "good": good,
        "good_pods": ["0123456789abcdef"],
        "good_models": [model["name"] for model in spec["models"]],
        "rejection": {"generation": 7, "images": images, "cause": "decode: Container main exited with code 1."},
        "commits": {"org/chat@v1": "0123456789abcdef0123456789abcdef01234567"},
    }
    return reopen("stored rollout", rollout, exclude_defaults=True)
