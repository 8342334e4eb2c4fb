"""`promtool test rules`, on the rules as the chart renders them. It needs helm and promtool, and no cluster."""

import re
from typing import NamedTuple

import yaml

from tests.cluster.helm import CHART, render_chart
from tests.cluster.kubectl import run
from tests.unit.operator.specs import REPOSITORY

POD_LABELS = {"namespace": "team", "quartet_deployment": "a", "quartet_role": "decode", "pod": "p"}
# In promtool's notation, "a+bxN" starts at a, and grows by b each minute for N minutes.
RISING = "0+60x60"
FLAT = "5+0x60"


class Series(NamedTuple):
    metric: str
    labels: dict[str, str]
    healthy_values: str
    sick_values: str


ALERT_INPUTS = {
    "QuartetErrors": [
        Series("quartet_gateway_requests_total", {"status": "200"}, RISING, RISING),
        Series("quartet_gateway_requests_total", {"status": "503"}, "0+1x60", "0+9x60"),
    ],
    "QuartetOverloaded": [Series("quartet_gateway_requests_total", {"status": "429"}, FLAT, RISING)],
    "QuartetRequestsHeld": [Series("quartet_gateway_held_requests", {}, "0+0x40 3 3 3 3 3 3", FLAT)],
    "QuartetModelNotReady": [Series("quartet_model_ready", {"model": "m"}, "1+0x60", "0+0x60")],
    "QuartetPodDown": [Series("up", {}, "1+0x60", "0+0x60")],
    "QuartetRanksRestarting": [Series("quartet_group_restarts_total", {}, FLAT, "0+1x60")],
    "QuartetMemoryFull": [
        Series("quartet_memory_used_bytes", {}, "90+0x60", "97+0x60"),
        Series("quartet_memory_budget_bytes", {}, "100+0x60", "100+0x60"),
    ],
    "QuartetModelsThrashing": [
        Series("quartet_model_evictions_total", {"model": "m", "reason": "request"}, FLAT, "0+2x60")
    ],
    "QuartetPrefillMissing": [Series("quartet_fallback_prefills_total", {}, FLAT, RISING)],
}


def promtool_test(alert, sick):
    """Returns a test that only this alert fires for a sick deployment, or that none does for a healthy one."""
    input_series = []
    for series in ALERT_INPUTS[alert]:
        selector = ",".join(f'{name}="{value}"' for name, value in (POD_LABELS | series.labels).items())
        values = series.sick_values if sick else series.healthy_values
        input_series.append({"series": f"{series.metric}{{{selector}}}", "values": values})
    firing = 'count by (alertname) (ALERTS{alertstate="firing"})'
    expected = [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if sick else []
    return {
        "interval": "1m",
        "input_series": input_series,
        "promql_expr_test": [{"expr": firing, "eval_time": "45m", "exp_samples": expected}],
    }


def test_each_alert_fires_when_it_should_and_only_then(tmp_path):
    values = "monitoring.podMonitor=true,monitoring.alertRules=true,monitoring.dashboard=true,monitoring.labels.team=a"
    children = render_chart(CHART, "--set", values)
    labelled = {child["kind"]: child for child in children if child["metadata"].get("labels", {}).get("team")}
    assert set(labelled) == {"PodMonitor", "PrometheusRule", "ConfigMap"}
    rules = yaml.safe_dump(labelled["PrometheusRule"]["spec"])
    assert set(re.findall(r"alert: (\w+)", rules)) == set(ALERT_INPUTS)

    tests = [promtool_test(alert, sick) for alert in ALERT_INPUTS for sick in (False, True)]
    (tmp_path / "rules.yaml").write_text(rules)
    (tmp_path / "test.yaml").write_text(yaml.safe_dump({"rule_files": ["rules.yaml"], "tests": tests}))
    run("promtool", "test", "rules", tmp_path / "test.yaml")

    manual = (REPOSITORY / "docs/monitoring.md").read_text()
    for alert in ALERT_INPUTS:
        assert f"`{alert}`" in manual
    for counter in re.findall(r"quartet_(?:gateway_)?(\w+_total)", rules):
        assert re.search(f"`(quartet_|quartet_gateway_)?{counter}`", manual)
