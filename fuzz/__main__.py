"""Fuzzes each target for a set time, in a process of its own, and fails if any of them finds something."""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

from fuzz import targets

OUTPUT = Path("build/fuzz")
SECONDS_FOR_ONE_INPUT = 20
MOST_INPUT_BYTES = 1 << 14
MOST_MEMORY_MIB = 2048


def sanitizer_environment() -> dict[str, str]:
    """AddressSanitizer must be loaded first. It looks for libstdc++ at that moment, to follow torch's exceptions."""
    libraries = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    return {
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0:abort_on_error=1",  # libFuzzer saves the input on SIGABRT
        "SANITIZED_KERNELS": str(OUTPUT / "sanitized/quartet_server/kernels/cpu"),
    }


def fuzz(name: str, seconds: int) -> bool:
    """Runs one target, says how that went, and returns whether it found nothing."""
    corpus = OUTPUT / name / "corpus"
    corpus.mkdir(parents=True, exist_ok=True)
    command = [
        *(sys.executable, "-m", "fuzz.campaign", name, str(corpus)),
        f"-max_total_time={seconds}",
        f"-timeout={SECONDS_FOR_ONE_INPUT}",
        f"-max_len={MOST_INPUT_BYTES}",
        f"-rss_limit_mb={MOST_MEMORY_MIB}",
        f"-artifact_prefix={OUTPUT / name}/",
    ]
    environment = os.environ | (sanitizer_environment() if name == "kernels" else {})
    log = OUTPUT / name / "log"
    with log.open("wb") as output:
        status = subprocess.call(command, stdout=output, stderr=output, env=environment)
    finished = re.search(rb"^Done (\d+) runs", log.read_bytes(), re.MULTILINE)
    if status or not finished:
        print(f"{name}: FAILED. {log} has the error, and names the file that holds the input.", flush=True)
        return False
    print(f"{name}: nothing found in {int(finished[1]):,} inputs.", flush=True)
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="TARGET", help=f"any of {', '.join(targets.NAMES)}; all by default")
    parser.add_argument("--seconds", type=int, default=60, help="for each target")
    arguments = parser.parse_args()
    passed = [fuzz(name, arguments.seconds) for name in arguments.names or targets.NAMES]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
