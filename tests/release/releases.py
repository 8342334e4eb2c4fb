"""The recorded releases: one folder each, beside this file."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import yaml

FOLDER = Path(__file__).parent


@dataclass(frozen=True)
class Tree:
    """A checkout, or a release's folder, which keeps its copies of the chart, CRD and examples at the same paths."""

    root: Path

    @property
    def chart(self):
        return self.root / "charts/quartet"

    @property
    def examples(self):
        return self.root / "examples"

    @property
    def crd_file(self):
        return self.root / "crds/quartet.dev_modeldeployments.yaml"

    def crd(self):
        return yaml.safe_load(self.crd_file.read_text())["spec"]

    def values(self):
        return yaml.safe_load(without_image_versions((self.chart / "values.yaml").read_text()))

    def values_schema(self):
        return json.loads((self.chart / "values.schema.json").read_text())


class Release(Tree):
    def __str__(self):
        return self.root.name

    def read(self, name):
        """Returns one of the observations that record.py wrote."""
        return json.loads((self.root / f"{name}.json").read_text())

    def manifests(self):
        """Returns the examples, and the resource that sets every field."""
        files = [*sorted(self.examples.glob("*.yaml")), self.root / "every_field.yaml"]
        return [yaml.safe_load(file.read_text()) for file in files]

    def every_value(self):
        """Returns chart values in which none has its default."""
        return yaml.safe_load((self.root / "every_value.yaml").read_text())


WORKING_TREE = Tree(FOLDER.parents[1])
RELEASES = sorted(
    (Release(file.parent) for file in FOLDER.glob("*/release.json")),
    key=lambda release: release.read("release")["date"],
)
"""The oldest comes first."""


def without_image_versions(text):
    """The default images carry the version in their tags, so those defaults change with every release."""
    return re.sub(r"(quartet-(?:server|operator)):\d+\.\d+\.\d+", r"\1:VERSION", text)


def unreviewed(breaks):
    """Leaves out the changes that reviewed_changes.yaml has found harmless."""
    reviewed = yaml.safe_load((FOLDER / "reviewed_changes.yaml").read_text())
    return [line for line in breaks if line not in reviewed]
