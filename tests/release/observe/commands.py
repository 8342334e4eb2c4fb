"""What the commands of the running Python's Quartet offer, seen by running them."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import yaml

from tests.release.releases import without_image_versions

QUARTET = Path(sys.executable).with_name("quartet")
MODULES = ("quartet_operator.kube", "quartet_operator.kube.selftest", "quartet_server.gateway", "quartet_server.worker")
"""The chart and the operator start these by name, perhaps in the image of another release."""


def run(*command, input=""):
    environment = os.environ | {"TYPER_USE_RICH": "0", "COLUMNS": "80", "NO_COLOR": "1"}
    return subprocess.run(command, input=input, env=environment, capture_output=True, text=True, timeout=120)


def output_of(*command, input=""):
    result = run(*command, input=input)
    assert result.returncode == 0, f"{command}: {result.stderr}"
    return result.stdout


def flags():
    """Returns each command's flags and arguments from its `--help`, as a JSON Schema, to be compared as one."""
    pages = {"quartet": output_of(QUARTET, "--help")}
    for subcommand in re.findall(r"^  (\S+)", pages["quartet"].partition("Commands:")[2], re.MULTILINE):
        pages[f"quartet {subcommand}"] = output_of(QUARTET, subcommand, "--help")
    for module in MODULES:
        pages[f"python -m {module}"] = output_of(sys.executable, "-m", module, "--help")
    return {"properties": {command: parse_help(page) for command, page in pages.items()}}


def parse_help(page):
    """Reads a page of Typer's or argparse's. Each spelling of a flag is a property, and so is each argument's place."""
    usage = page.partition("\n\n")[0]
    # argparse marks what is required only by leaving it out of brackets here.
    required_in_usage = re.sub(r"\[.*?\]", "", usage, flags=re.DOTALL).split() if usage.startswith("usage") else []
    schema = {"properties": {}, "required": []}
    for heading, section in re.findall(r"^(\w[\w ]*):\n((?:  .*\n)+)", page, re.MULTILINE):
        if heading == "Commands":
            continue
        for place, entry in enumerate(re.findall(r"^  (\S.*\n(?:   .*\n)*)", section, re.MULTILINE), start=1):
            signature, *explanation = re.split(r"\s{2,}", re.sub(r"(?<=\w-)\n +", "", entry).strip())
            explanation = without_image_versions(" ".join(explanation))
            words = signature.replace(",", "").split()
            spellings = [word for word in words if word.startswith("-")]
            names = spellings or [f"argument {place}"]
            for name in names:
                schema["properties"][name] = _describe_flag(len(words) > len(spellings), explanation)
            if re.search(r"[\[ ]required\]", explanation) or words[0] in required_in_usage:
                schema["required"] += names
    return schema


def _describe_flag(takes_value, explanation):
    flag = {"type": "string" if takes_value else "boolean"}
    for keyword, pattern, read in (
        ("default", r"[\[ ]default: ([^;\]]+)[;\]]", str),
        ("minimum", r"(?:x>=|(?=-?[\d.]+<=x))(-?[\d.]+)", float),
        ("maximum", r"x<=(-?[\d.]+)", float),
        ("enum", r"Any of ([^.]+)\.", lambda names: names.split(", ")),
        ("x-variable", r"\[env var: (\w+)", str),
    ):
        match = re.search(pattern, explanation)
        if match:
            flag[keyword] = read(match[1])
    return flag


def exit_codes(scratch):
    missing_file = scratch / "missing.yaml"
    # Bound and not listening, so that a connection is refused. The other listens, so that its port is taken.
    with socket.socket() as silent, socket.create_server(("127.0.0.1", 0)) as taken:
        silent.bind(("127.0.0.1", 0))
        silent_url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        results = {
            "--version": run(QUARTET, "--version"),
            "serve, with a missing file": run(QUARTET, "serve", "-f", missing_file),
            "serve, on a taken port": run(QUARTET, "serve", scratch, "--port", str(taken.getsockname()[1])),
            "render, with a wrong manifest": run(QUARTET, "render", "-f", "-", input="kind: ModelDeployment"),
            "status, with no gateway": run(QUARTET, "status", silent_url),
            "bench, with no server": run(QUARTET, "bench", silent_url, "-w", "single", "--rounds", "1"),
            "bench, with an unknown workload": run(QUARTET, "bench", silent_url, "-w", "no-such-workload"),
            "a pod without settings": run(sys.executable, "-m", "quartet_server.worker", "--settings", missing_file),
        }
    return {case: result.returncode for case, result in results.items()}


def render(manifests):
    """Returns the objects of `quartet render` by `Kind/name`."""
    output = output_of(QUARTET, "render", "-f", "-", input=yaml.safe_dump_all(manifests))
    children = yaml.safe_load_all(without_image_versions(output))
    return {f"{child['kind']}/{child['metadata']['name']}": child for child in children}


def public_parts(children):
    """Keeps of rendered objects what users select on, connect to and patch, and what a pod's image must understand."""
    parts = {}
    for key, child in children.items():
        parts[key] = {"labels": child["metadata"]["labels"]}
        if child["kind"] == "Service":
            parts[key]["spec"] = child["spec"]
        if child["kind"] == "Deployment":
            template = child["spec"]["template"]
            [container] = template["spec"]["containers"]
            parts[key] |= {
                "selector": json.dumps(child["spec"]["selector"], sort_keys=True),  # Kubernetes lets nothing be added
                "command": " ".join(container["command"]),  # nor would an old image take another flag
                "container": container["name"],
                "pod labels": template["metadata"]["labels"],
                "ports": container["ports"],
                "probes": {name: probe["httpGet"] for name, probe in container.items() if name.endswith("Probe")},
                "variables": sorted(variable["name"] for variable in container["env"]),
            }
    return parts


def settings_files(children):
    """Returns the settings in the rendered ConfigMaps, by the map's name."""
    files = {}
    for child in children.values():
        if child["kind"] == "ConfigMap":
            [content] = child["data"].values()
            files[child["metadata"]["name"]] = json.loads(content)
    return files
