"""What only a checkout's files can tell, since provoking it would take a cluster, a GPU or a fault.

The scans go by string literals, never by the name of a module, class or function.
"""

import ast
import functools
import re


def scan(tree):
    server = _nodes(tree.root / "server")
    operator = _nodes(tree.root / "operator")
    return {
        "build arguments": {file.name: _build_arguments(file) for file in sorted(tree.root.glob("Dockerfile.*"))},
        "condition types": sorted(_documented_condition_types(tree) & _strings(operator)),
        "environment variables": sorted(
            string for string in _strings(server + operator) if re.fullmatch(r"(QUARTET|HF|OTEL)_[A-Z_]+", string)
        ),
        "error codes": sorted(_error_codes(server)),
    }


def declared_labels(tree, metric):
    """Returns the labels of a metric that has no sample yet: the list in the call that begins with its name."""
    for call in _nodes(tree.root / "server"):
        if isinstance(call, ast.Call) and metric in _strings(call.args[:1]):
            arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
            lists = [argument for argument in arguments if isinstance(argument, ast.List | ast.Tuple)]
            return sorted(label for labels in lists for label in _strings(labels.elts))
    return []


@functools.cache
def _nodes(folder):
    return [node for file in sorted(folder.rglob("*.py")) for node in ast.walk(ast.parse(file.read_text()))]


def _strings(nodes):
    return {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}


def _build_arguments(dockerfile):
    """Returns each argument's default. The base image's is left out, since it moves with Python's releases."""
    defaults = dict(re.findall(r"^ARG (\w+)=?(.*)$", dockerfile.read_text(), re.MULTILINE))
    return {name: "" if name == "BASE_IMAGE" else default for name, default in defaults.items()}


def _documented_condition_types(tree):
    status = tree.crd()["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["status"]
    description = status["properties"]["conditions"]["items"]["properties"]["type"]["description"]
    return set(re.findall(r"`(\w+)`", description))


def _error_codes(nodes):
    """Returns every string that is passed as `code=`, directly or through a constant."""
    constants = {}
    for node in nodes:
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name) and node.targets[0].id.isupper():
            constants[node.targets[0].id] = node.value
    values = []
    for node in nodes:
        if isinstance(node, ast.keyword) and node.arg == "code":
            name = ast.unparse(node.value).rpartition(".")[2]
            values.append(constants.get(name, node.value))
    return _strings(values)
