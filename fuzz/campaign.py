"""Fuzzes one target in this process, with atheris: `python -m fuzz.campaign TARGET CORPUS [libFuzzer's flags]`."""

import sys
from pathlib import Path
from random import Random

import atheris

from fuzz import documents, targets


def main() -> None:
    name, corpus, *flags = sys.argv[1:]
    with atheris.instrument_imports(include=["quartet_server", "quartet_operator", "fuzz.targets"]):
        target = targets.load(name)
    seeds = list(target.seeds())
    for number, seed in enumerate(seeds):
        Path(corpus, f"seed-{number}").write_bytes(seed)

    def mutate(data: bytes, max_size: int, seed: int) -> bytes:
        random = Random(seed)
        mutated = None
        if target.codec and random.random() < 0.7:
            mutated = documents.mutate(data, random.choice(seeds), target.codec, random)
        return (mutated or atheris.Mutate(data, max_size))[:max_size]

    atheris.Setup([sys.argv[0], *flags, corpus], target.check, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
