"""Which wheels `make gpu-bundle` chooses, from a made-up index and with no network."""

import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from scripts.gpu_bundle import (
    MIB,
    REPOSITORY,
    Bundle,
    BundleError,
    Target,
    Wheel,
    choose,
    missing_wheels,
    parse_installed,
    project_needs,
    write,
)

# Each package's size in MiB, and what its metadata requires.
INDEX = {
    "web": (1, ["schema>=2", "backport; python_version < '3.12'", "colours; os_name == 'nt'", "fast; extra == 'fast'"]),
    "schema": (2, ["web"]),
    "backport": (1, []),
    "fast": (1, []),
    "models": (10, ["torch==2.13.0", "triton", "nvidia-cublas", "cuda-bindings"]),
    "codec": (30, []),
    "voice": (5, ["codec"]),
    "photos": (1, []),
}


def target(installed="", python="3.12"):
    return Target(python, "2.35", "x86_64", parse_installed(installed))


def download(requirement):
    name = Requirement(requirement).name
    if name not in INDEX:
        raise BundleError(f"There is no wheel of {name}.")
    size, requirements = INDEX[name]
    return Wheel(Path(f"{name}.whl"), size * MIB, tuple(map(Requirement, requirements)))


def bundle_of(required, optional, tree_mib, limit_mib):
    def resolve(requirements):
        return missing_wheels(requirements, target(), download)

    groups = {name: [Requirement(name)] for name in optional}
    return choose(map(Requirement, required), groups, resolve, tree_mib * MIB, limit_mib * MIB)


@pytest.mark.parametrize(
    ("asked", "machine", "expected"),
    [
        pytest.param(["web"], target(), {"web", "schema"}, id="requirements are followed, round a cycle too"),
        pytest.param(["web"], target("schema==2.1"), {"web"}, id="a version that will do"),
        pytest.param(["web"], target("schema==1.9"), {"web", "schema"}, id="a version that is too old"),
        pytest.param(["web"], target("Schema"), {"web"}, id="a bare name is any version"),
        pytest.param(["web"], target("web"), set(), id="what is there has its own requirements"),
        pytest.param(["web"], target(python="3.11"), {"web", "schema", "backport"}, id="the target's markers"),
        pytest.param(["web", "web[fast]"], target(), {"web", "schema", "fast"}, id="an extra"),
        pytest.param(["models"], target("torch==2.11.0+cu130"), {"models"}, id="never torch or CUDA"),
    ],
)
def test_only_what_the_target_lacks_is_taken(asked, machine, expected):
    assert set(missing_wheels(map(Requirement, asked), machine, download)) == expected


def test_pip_freezes_output_is_read():
    freeze = "# a comment\n\nHugging_Face.Hub==1.3  # why\npip\nlocal @ file:///src/local\n-e git+https://host/repo\n"
    assert parse_installed(freeze) == {"hugging-face-hub": "1.3", "pip": None, "local": None}


def test_every_manylinux_tag_up_to_the_targets_glibc_is_offered():
    platforms = target().platforms()
    assert platforms[0] == "manylinux_2_35_x86_64"
    assert "manylinux_2_31_x86_64" in platforms
    assert "manylinux2014_x86_64" in platforms


@pytest.mark.parametrize(
    ("limit_mib", "left_out"),
    [(48, set()), (47, {"photos"}), (46, {"voice"}), (41, {"codec", "voice"}), (12, {"codec", "voice", "photos"})],
)
def test_optional_wheels_go_in_in_order_while_they_and_the_tree_fit(limit_mib, left_out):
    optional = ["codec", "voice", "photos"]
    bundle = bundle_of(["models"], optional, tree_mib=2, limit_mib=limit_mib)
    assert set(bundle.left_out) == left_out
    assert set(bundle.wheels) == {"models", *optional} - left_out


def test_required_wheels_over_the_limit_are_listed_largest_first():
    with pytest.raises(BundleError, match=r"tree \(2.0 MiB\).*wheels \(13.0 MiB\).*limit of 14.0 MiB") as refusal:
        bundle_of(["web", "models"], [], tree_mib=2, limit_mib=14)
    listed = [line.split()[-1] for line in str(refusal.value).splitlines() if line.endswith(".whl")]
    assert listed == ["models.whl", "schema.whl", "web.whl"]


def test_a_package_with_no_wheel_fails_the_bundle_only_if_it_is_required():
    assert bundle_of([], ["rare"], tree_mib=2, limit_mib=64).left_out == {"rare": "There is no wheel of rare."}
    with pytest.raises(BundleError, match="no wheel of rare"):
        bundle_of(["rare"], [], tree_mib=2, limit_mib=64)


def test_the_needs_come_from_the_projects_own_file():
    required, optional = project_needs((REPOSITORY / "pyproject.toml").read_text())
    names = {requirement.name for requirement in required}
    assert {"pydantic", "llguidance", "openai"} <= names
    assert names.isdisjoint({"av", "kopf", "playwright"})
    assert [requirement.name for requirement in optional["audio"]] == ["av"]


def test_a_wheel_is_read_and_replaces_those_of_an_earlier_bundle(tmp_path):
    path = tmp_path / "web-2-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("web-2.dist-info/METADATA", "Name: web\nRequires-Dist: schema>=2\n\nRequires-Dist: prose")
        archive.writestr("web/vendored-1.dist-info/METADATA", "Requires-Dist: other")
    wheel = Wheel.read(path)
    assert wheel.requirements == (Requirement("schema>=2"),)

    folder = tmp_path / "bundle"
    folder.mkdir()
    (folder / "web-1-py3-none-any.whl").touch()
    write(Bundle({"web": wheel}, {}), target(), folder)
    assert {file.name for file in folder.iterdir()} == {path.name, "python-version"}
