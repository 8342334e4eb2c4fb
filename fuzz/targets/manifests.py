"""Manifests, from their bytes to the settings of their pods."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import yaml

from fuzz.documents import JSON, Codec
from fuzz.targets import Target
from quartet_operator import plan
from quartet_operator.spec.manifest import read_manifest
from quartet_operator.spec.rules import SpecError

_REPOSITORY = Path(__file__).parents[2]


def check(data: bytes) -> None:
    with contextlib.suppress(SpecError):
        for deployment in read_manifest(data).deployments:
            plan.gateway_settings(deployment.spec, {}).model_dump_json()
            for group in plan.worker_groups(deployment.spec, lambda uri: "/models").values():
                group.settings.model_dump_json()


def seeds() -> Iterator[bytes]:
    for path in sorted([*_REPOSITORY.glob("examples/*.yaml"), *_REPOSITORY.glob("tests/release/every_*.yaml")]):
        yield path.read_bytes()


_YAML = Codec(lambda data: next(yaml.load_all(data, getattr(yaml, "CSafeLoader", yaml.SafeLoader))), JSON.encode)
TARGET = Target(check, seeds, _YAML)
