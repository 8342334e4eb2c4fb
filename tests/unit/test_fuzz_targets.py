"""Each fuzz target's checks hold for its seeds, and for every input that has once broken them."""

from pathlib import Path

import pytest

from fuzz import targets

FINDINGS = sorted((Path(__file__).parents[2] / "fuzz/findings").glob("*/*"))


@pytest.mark.parametrize("name", targets.NAMES)
def test_a_target_passes_on_its_seeds(name):
    target = targets.load(name)
    seeds = list(target.seeds())
    assert seeds
    for seed in seeds:
        target.check(seed)


@pytest.mark.parametrize("finding", FINDINGS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_finding_stays_mended(finding):
    targets.load(finding.parent.name).check(finding.read_bytes())
