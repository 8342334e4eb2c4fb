"""`promtool test rules`, on the rules as the chart renders them. It needs helm and promtool, and no cluster."""

import re

import yaml

from tests.cluster.kubectl import run
from tests.unit.operator.specs import REPOSITORY

POD = {"namespace": "team", "quartet_deployment": "a", "quartet_role": "decode", "pod": "p"}
RISING, FLAT = "0+60x60", "5+0x60"
# Each alert's series, with the values of a healthy deployment and those of a sick one.
CASES = {
    "QuartetErrors": [
        ("quartet_gateway_requests_total", {"status": "200"}, RISING, RISING),
        ("quartet_gateway_requests_total", {"status": "503"}, "0+1x60", "0+9x60"),
    ],
    "QuartetOverloaded": [("quartet_gateway_requests_total", {"status": "429"}, FLAT, RISING)],
    "QuartetRequestsHeld": [("quartet_gateway_held_requests", {}, "0+0x40 3 3 3 3 3 3", FLAT)],
    "QuartetModelNotReady": [("quartet_model_ready", {"model": "m"}, "1+0x60", "0+0x60")],
    "QuartetPodDown": [("up", {}, "1+0x60", "0+0x60")],
    "QuartetRanksRestarting": [("quartet_group_restarts_total", {}, FLAT, "0+1x60")],
    "QuartetMemoryFull": [
        ("quartet_memory_used_bytes", {}, "90+0x60", "97+0x60"),
        ("quartet_memory_budget_bytes", {}, "100+0x60", "100+0x60"),
    ],
    "QuartetModelsThrashing": [("quartet_model_evictions_total", {"model": "m", "reason": "request"}, FLAT, "0+2x60")],
    "QuartetPrefillMissing": [("quartet_fallback_prefills_total", {}, FLAT, RISING)],
}


def rules_test(alert, sick):
    def selector(labels):
        return ",".join(f'{name}="{value}"' for name, value in (POD | labels).items())

    series = [
        {"series": f"{name}{{{selector(labels)}}}", "values": values[sick]} for name, labels, *values in CASES[alert]
    ]
    firing = 'count by (alertname) (ALERTS{alertstate="firing"})'
    expected = [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if sick else []
    return {
        "interval": "1m",
        "input_series": series,
        "promql_expr_test": [{"expr": firing, "eval_time": "45m", "exp_samples": expected}],
    }


def test_each_alert_fires_when_it_should_and_only_then(tmp_path):
    values = "monitoring.podMonitor=true,monitoring.alertRules=true,monitoring.dashboard=true,monitoring.labels.team=a"
    rendered = run("helm", "template", "quartet", REPOSITORY / "charts/quartet", "--set", values).stdout
    objects = {
        it["kind"]: it for it in yaml.safe_load_all(rendered) if it and it["metadata"].get("labels", {}).get("team")
    }
    assert set(objects) == {"PodMonitor", "PrometheusRule", "ConfigMap"}
    (tmp_path / "rules.yaml").write_text(rules := yaml.safe_dump(objects["PrometheusRule"]["spec"]))
    assert set(re.findall(r"alert: (\w+)", rules)) == set(CASES)
    tests = [rules_test(alert, sick) for alert in CASES for sick in (False, True)]
    (tmp_path / "test.yaml").write_text(yaml.safe_dump({"rule_files": ["rules.yaml"], "tests": tests}))
    run("promtool", "test", "rules", tmp_path / "test.yaml")

    documented = (REPOSITORY / "docs/monitoring.md").read_text()
    assert all(f"`{alert}`" in documented for alert in CASES)
    assert all(
        re.search(f"`(quartet_|quartet_gateway_)?{it}`", documented)
        for it in re.findall(r"quartet_(?:gateway_)?(\w+_total)", rules)
    )
