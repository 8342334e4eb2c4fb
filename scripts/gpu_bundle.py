"""Gathers the wheels that a GPU machine with no network lacks for `make test-gpu`. See docs/gpu.md.

It needs only pip and `packaging`, so it runs before the project is installed.
"""

import argparse
import email
import functools
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

REPOSITORY = Path(__file__).resolve().parents[1]
MIB = 1 << 20
LARGEST_LISTED = 5
LEAST_REPACKED_BYTES = 20 * MIB

# The part of the `dev` extra that tests/gpu and tests/conftest.py use.
TEST_PACKAGES = ("hypothesis", "openai", "pytest", "pytest-asyncio", "pytest-timeout", "pytest-xdist")
# These export traces, and fetch kernels from the hub for transformers. Neither happens without a network.
UNUSED_PACKAGES: tuple[str, ...] = ("obstore", "opentelemetry-exporter-otlp-proto-http", "opentelemetry-sdk", "kernels")
# These detect voices, which is not done on a GPU, so tests/gpu does without them.
UNUSED_PACKAGES += ("onnxruntime", "silero-vad")
# Each group goes in whole if it still fits, in this order. The tests that need an absent one skip.
OPTIONAL_PACKAGES = {
    "audio": ("av",),
    "Voxtral": ("av", "mistral-common", "soundfile"),
    "HEIC": ("pi-heif",),
}
# These are built for the machine's driver and for each other, so the machine's own always stay.
GPU_STACK = re.compile(r"torch(audio|vision)?|triton|(nvidia|cuda)-.*")


class BundleError(Exception):
    """The bundle cannot be made. The message says why."""


@dataclass(frozen=True)
class Wheel:
    """A downloaded wheel, with the requirements that its metadata declares."""

    path: Path
    size: int
    requirements: tuple[Requirement, ...]

    @classmethod
    def read(cls, path: Path) -> "Wheel":
        with zipfile.ZipFile(path) as archive:
            (name,) = (name for name in archive.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", name))
            metadata = email.message_from_string(archive.read(name).decode())
        return cls(path, path.stat().st_size, tuple(map(Requirement, metadata.get_all("Requires-Dist", []))))


Wheels = dict[str, Wheel]
"""Wheels by their package's canonical name."""


@dataclass(frozen=True)
class Target:
    """The Linux machine that the bundle is for."""

    python: str
    glibc: str
    architecture: str
    installed: Mapping[str, str | None]
    """The version of each package, by canonical name. None stands for a version that meets any requirement."""

    def has(self, requirement: Requirement) -> bool:
        name = canonicalize_name(requirement.name)
        if name not in self.installed:
            return False
        version = self.installed[name]
        return version is None or requirement.specifier.contains(version, prereleases=True)

    def needs(self, requirement: Requirement, extras: Iterable[str] = ()) -> bool:
        """Says whether the requirement's marker holds on the target, for a package asked for with these extras."""
        if requirement.marker is None:
            return True
        environment = {
            "python_version": self.python,
            "python_full_version": f"{self.python}.0",
            "implementation_name": "cpython",
            "platform_python_implementation": "CPython",
            "os_name": "posix",
            "sys_platform": "linux",
            "platform_system": "Linux",
            "platform_machine": self.architecture,
        }
        return any(requirement.marker.evaluate(environment | {"extra": extra}) for extra in ("", *extras))

    def platforms(self) -> list[str]:
        """Lists every manylinux tag that the target runs, newest first, since pip matches each tag exactly."""
        newest = int(self.glibc.removeprefix("2."))
        tags = [f"manylinux_2_{minor}" for minor in range(newest, 4, -1)]
        return [f"{tag}_{self.architecture}" for tag in (*tags, "manylinux2014")]


@dataclass(frozen=True)
class Bundle:
    """The wheels to carry, and the reason for each optional group that stays behind."""

    wheels: Wheels
    left_out: dict[str, str]


def parse_installed(freeze: str) -> dict[str, str | None]:
    """Reads `pip freeze`'s output. A line without `==`, such as a bare name, gives no version."""
    installed = {}
    for line in freeze.splitlines():
        # Comments, and options such as -e, do not begin with a name.
        entry = re.match(r"\s*(\w[\w.-]*)(?:==([^\s#;]+))?", line)
        if entry:
            installed[str(canonicalize_name(entry[1]))] = entry[2]
    return installed


def project_needs(pyproject: str) -> tuple[list[Requirement], dict[str, list[Requirement]]]:
    """Returns the requirements that the GPU tests cannot run without, and the optional groups."""
    project = tomllib.loads(pyproject)["project"]
    extras = project["optional-dependencies"]

    def by_name(lines: Iterable[str]) -> dict[str, Requirement]:
        return {canonicalize_name(requirement.name): requirement for requirement in map(Requirement, lines)}

    server = by_name([*project["dependencies"], *extras["server"]])
    declared = by_name(extras["dev"]) | server
    optional_names = {name for names in OPTIONAL_PACKAGES.values() for name in names}
    required = [declared[name] for name in (*server, *TEST_PACKAGES) if name not in optional_names]
    optional = {purpose: [declared[name] for name in names] for purpose, names in OPTIONAL_PACKAGES.items()}
    return required, optional


def missing_wheels(requirements: Iterable[Requirement], target: Target, download: Callable[[str], Wheel]) -> Wheels:
    """Follows the requirements through the wheels' metadata, and stops wherever the target has a package already."""
    wheels: Wheels = {}
    followed: set[tuple[str, frozenset[str]]] = set()
    waiting = deque(filter(target.needs, requirements))
    while waiting:
        requirement = waiting.popleft()
        name = canonicalize_name(requirement.name)
        extras = frozenset(requirement.extras)
        if GPU_STACK.fullmatch(name) or name in UNUSED_PACKAGES:
            continue
        if target.has(requirement) or (name, extras) in followed:
            continue
        followed.add((name, extras))
        if name not in wheels:
            wheels[name] = download(f"{name}{requirement.specifier}")
        waiting.extend(further for further in wheels[name].requirements if target.needs(further, extras))
    return wheels


def choose(
    required: Iterable[Requirement],
    optional: Mapping[str, Iterable[Requirement]],
    resolve: Callable[[Iterable[Requirement]], Wheels],
    tree_size: int,
    limit: int,
) -> Bundle:
    """Takes the required wheels, and then each optional group that keeps the tree and the wheels within `limit`."""
    wheels = resolve(required)
    if tree_size + size_of(wheels) > limit:
        raise BundleError(over_the_limit(wheels, tree_size, limit))
    left_out = {}
    for purpose, requirements in optional.items():
        try:
            with_group = resolve(requirements) | wheels
        except BundleError as error:
            left_out[purpose] = str(error)
            continue
        if tree_size + size_of(with_group) <= limit:
            wheels = with_group
        else:
            left_out[purpose] = f"It would take the total to {mib(tree_size + size_of(with_group))}."
    return Bundle(wheels, left_out)


def size_of(wheels: Wheels) -> int:
    return sum(wheel.size for wheel in wheels.values())


def mib(size: int) -> str:
    return f"{size / MIB:.1f} MiB"


def listing(wheels: Wheels) -> list[str]:
    """Returns a line for each wheel, largest first."""
    largest_first = sorted(wheels.values(), key=lambda wheel: -wheel.size)
    return [f"{mib(wheel.size):>10}  {wheel.path.name}" for wheel in largest_first]


def over_the_limit(wheels: Wheels, tree_size: int, limit: int) -> str:
    lines = [
        f"The tree ({mib(tree_size)}) and the required wheels ({mib(size_of(wheels))}) "
        f"are over the limit of {mib(limit)}. The largest wheels are:",
        *listing(wheels)[:LARGEST_LISTED],
        "Raise GPU_LIMIT_MIB, or name in GPU_INSTALLED's file the packages that the machine has.",
    ]
    return "\n".join(lines)


def download_wheel(requirement: str, target: Target, scratch: Path) -> Wheel:
    """Downloads the one wheel that meets the requirement on the target, at the version in constraints.txt."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    command = [sys.executable, "-m", "pip", "download", requirement, "--no-deps", "--only-binary=:all:"]
    command += ["--constraint", str(REPOSITORY / "constraints.txt"), "--dest", str(folder)]
    command += ["--implementation", "cp", "--python-version", target.python]
    command += [f"--platform={platform}" for platform in target.platforms()]
    pip = subprocess.run(command, capture_output=True, text=True)
    if pip.returncode:
        cause = pip.stderr.strip().rpartition("\n")[2]
        raise BundleError(f"pip got no wheel of {requirement} for Python {target.python}. It says: {cause}")
    (path,) = folder.glob("*.whl")
    if path.stat().st_size > LEAST_REPACKED_BYTES:
        repack(path)
    return Wheel.read(path)


def repack(wheel: Path) -> None:
    """Compresses a wheel's files with LZMA, which takes a quarter off large libraries. zipfile reads either form."""
    packed = wheel.with_suffix(".lzma")
    with zipfile.ZipFile(wheel) as source, zipfile.ZipFile(packed, "w") as target:
        for member in source.infolist():
            content = source.read(member)
            target.writestr(member, content, zipfile.ZIP_LZMA)
    packed.replace(wheel)


def measure_tree() -> int:
    """Returns the bytes of the files that git tracks, or would track once they were added."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    git = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
    if git.returncode:
        raise BundleError(f"The tree is measured with git, which says: {git.stderr.strip()}")
    paths = [REPOSITORY / name for name in git.stdout.split("\0")]
    return sum(path.stat().st_size for path in paths if path.is_file())


def write(bundle: Bundle, target: Target, folder: Path) -> None:
    """Replaces the folder's wheels, and notes their Python version for scripts/gpu_check.py."""
    folder.mkdir(parents=True, exist_ok=True)
    for stale in folder.glob("*.whl"):
        stale.unlink()
    for wheel in bundle.wheels.values():
        shutil.copy(wheel.path, folder)
    (folder / "python-version").write_text(target.python)


def version_argument(pattern: str, example: str) -> Callable[[str], str]:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise argparse.ArgumentTypeError(f"{text!r} is not a version like {example}")
        return text

    return check


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bundle", type=Path, required=True, help="the folder to fill")
    parser.add_argument("--limit-mib", type=float, required=True, help="for the tree and the wheels together")
    parser.add_argument("--installed", type=Path, required=True, help="the target's `pip freeze`")
    parser.add_argument("--python-version", type=version_argument(r"3\.\d+", "3.12"), required=True)
    parser.add_argument("--glibc", type=version_argument(r"2\.\d+", "2.35"), required=True)
    parser.add_argument("--architecture", required=True, help="as `uname -m` prints it")
    arguments = parser.parse_args()

    installed = parse_installed(arguments.installed.read_text(encoding="utf-8"))
    target = Target(arguments.python_version, arguments.glibc, arguments.architecture, installed)
    required, optional = project_needs((REPOSITORY / "pyproject.toml").read_text(encoding="utf-8"))
    tree_size = measure_tree()
    limit = int(arguments.limit_mib * MIB)
    with tempfile.TemporaryDirectory() as scratch:

        @functools.cache
        def download(requirement: str) -> Wheel:
            print(f"Downloading {requirement}", file=sys.stderr)
            return download_wheel(requirement, target, Path(scratch))

        def resolve(requirements: Iterable[Requirement]) -> Wheels:
            return missing_wheels(requirements, target, download)

        bundle = choose(required, optional, resolve, tree_size, limit)
        write(bundle, target, arguments.bundle)

    print(*listing(bundle.wheels), sep="\n")
    for purpose, reason in bundle.left_out.items():
        print(f"Left out: what only {purpose} needs. {reason}")
    print(
        f"{arguments.bundle} holds {len(bundle.wheels)} wheels for Python {target.python}, "
        f"{mib(size_of(bundle.wheels))} in all. "
        f"With the tree, that is {mib(tree_size + size_of(bundle.wheels))} of {mib(limit)}."
    )


if __name__ == "__main__":
    try:
        main()
    except (BundleError, OSError) as error:
        sys.exit(str(error))
