"""Records what a checkout offers, in a folder of tests/release that is named for its commit.

Run it from this repository's root, with the Python in which that checkout is installed:

    CHECKOUT/.venv/bin/python -m tests.release.record
"""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import quartet_operator
from tests.release.observe import commands, formats, serving, source
from tests.release.releases import FOLDER, Release, Tree


def describe_commit(checkout):
    def git(*arguments):
        command = ["git", "-C", checkout.root, *arguments]
        return subprocess.check_output(command, text=True, env=os.environ | {"TZ": "UTC"}).strip()

    if git("status", "--porcelain", "--untracked-files=no"):
        raise SystemExit(f"{checkout.root} has changes that are not committed, so it is not a release.")
    return {"commit": git("rev-parse", "HEAD"), "date": git("log", "-1", "--format=%cd", "--date=iso-strict-local")}


def copy_files(checkout, release):
    shutil.copytree(checkout.chart, release.chart)
    release.crd_file.parent.mkdir()
    shutil.copy(checkout.crd_file, release.crd_file)
    release.examples.mkdir()
    for manifest in checkout.examples.glob("*.yaml"):
        shutil.copy(manifest, release.examples)
    for name in ("every_field.yaml", "every_value.yaml"):
        shutil.copy(FOLDER / name, release.root)


def observe(checkout, manifests, scratch):
    children = commands.render(manifests)
    return {
        "source": source.scan(checkout),
        "flags": commands.flags(),
        "exit_codes": commands.exit_codes(scratch),
        "objects": commands.public_parts(children),
        "settings": commands.settings_files(children),
        "schemas": formats.schemas(),
        "stored_rollout": formats.stored_rollout(manifests[-1]["spec"]),
        **serving.observe(checkout, scratch),
    }


def main():
    checkout = Tree(Path(quartet_operator.__file__).parents[2])
    commit = describe_commit(checkout)
    folder = FOLDER / commit["commit"][:7]
    with tempfile.TemporaryDirectory() as scratch:
        # The folder is replaced only once the whole recording has succeeded.
        release = Release(Path(scratch, "release"))
        copy_files(checkout, release)
        observations = observe(checkout, release.manifests(), Path(scratch))
        for name, observation in (observations | {"release": commit}).items():
            (release.root / f"{name}.json").write_text(json.dumps(observation, indent=1, sort_keys=True) + "\n")
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(release.root, folder)
    print(f"Recorded {checkout.root} in {folder}.")


if __name__ == "__main__":
    main()
