"""A release's values still render the chart, and each still has its effect. It needs helm, and no cluster."""

import pytest
import yaml

from tests.cluster.helm import CHART, render_chart
from tests.release.comparison import losses
from tests.release.releases import RELEASES, without_image_versions

pytestmark = pytest.mark.parametrize("release", RELEASES, ids=str)


def render(chart, values):
    return render_chart(chart, "--values", "-", input=yaml.safe_dump(values))


def outline(children):
    """Returns the objects' names, with the operator's selector and flags."""
    [operator] = [child["spec"] for child in children if child["kind"] == "Deployment"]
    [container] = operator["template"]["spec"]["containers"]
    return {
        "objects": [f"{child['kind']}/{child['metadata']['name']}" for child in children],
        "selector": str(operator["selector"]),  # as one value, since Kubernetes lets nothing be added to it
        "flags": [without_image_versions(flag) for flag in container["args"]],
    }


def single_values(values):
    """Yields each value alone, as a values file."""
    for name, value in values.items():
        if isinstance(value, dict):
            yield from ({name: {inner_name: inner_value}} for inner_name, inner_value in value.items())
        else:
            yield {name: value}


def test_released_values_give_the_same_objects_and_flags(release):
    for values in (release.values(), release.every_value()):
        assert losses(outline(render(release.chart, values)), outline(render(CHART, values))) == []


def test_no_released_value_is_ignored(release):
    dashboard = {"dashboard": True}  # or `monitoring.labels` would have no object to go on
    for values in single_values(release.every_value()):
        base = {"monitoring": dashboard} if "labels" in values.get("monitoring", {}) else {}
        changed = values | {name: section | values[name] for name, section in base.items()}
        assert render(CHART, changed) != render(CHART, base), values
