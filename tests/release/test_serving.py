"""Clients, dashboards and log queries that were written for a release still work with a running deployment."""

import jsonschema
import pytest

from tests.release.comparison import inline_references, losses, narrowings
from tests.release.observe import serving
from tests.release.releases import WORKING_TREE, unreviewed


@pytest.fixture(scope="module")
def observed(tmp_path_factory):
    return serving.observe(WORKING_TREE, tmp_path_factory.mktemp("serving"))


def requests_schema(openapi):
    """Turns an OpenAPI description into one schema, with a property for each method of each route."""
    routes = {}
    for path, methods in inline_references(openapi["paths"], openapi).items():
        for method, operation in methods.items():
            bodies = operation.get("requestBody", {}).get("content", {})
            inputs = {media_type: body["schema"] for media_type, body in bodies.items()}
            required = []
            for parameter in operation.get("parameters", []):
                name = f"{parameter['in']} {parameter['name']}"
                inputs[name] = parameter["schema"]
                if parameter.get("required"):
                    required.append(name)
            routes[f"{method.upper()} {path}"] = {"properties": inputs, "required": required}
    return {"properties": routes}


def test_every_route_keeps_its_request_fields_and_no_bound_is_tighter(release, observed):
    assert unreviewed(narrowings(requests_schema(release.read("openapi")), requests_schema(observed["openapi"]))) == []


def test_every_route_answers_with_the_same_status_and_fields(release, observed):
    assert losses(release.read("answers"), observed["answers"]) == []


def test_every_error_keeps_its_status_code_type_and_param(release, observed):
    assert losses(release.read("errors"), observed["errors"]) == []


def test_every_metric_keeps_its_type_and_labels(release, observed):
    assert losses(release.read("metrics"), observed["metrics"]) == []


def test_json_logs_keep_their_fields(release, observed):
    assert losses(release.read("logs"), observed["logs"]) == []


def test_released_gateways_can_read_the_reports_of_new_workers(release, observed):
    assert observed["status"]["pods"]
    for pod in observed["status"]["pods"]:
        jsonschema.validate(pod["report"], release.read("schemas")["worker report"])
