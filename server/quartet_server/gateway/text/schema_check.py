"""Finding out whether a grammar's schemas can be compiled, in a process whose death costs only that request."""

import hashlib
import re
import threading
from collections import OrderedDict
from contextlib import closing, suppress

from quartet_server.gateway import pools
from quartet_server.gateway.memory import MemoryAccount
from quartet_server.gateway.text.forms.lark import cannot_enforce
from quartet_server.gateway.text.grammars import Grammar
from quartet_server.runtime.sandbox import Allowance, ForkServer, NoSandboxError, Sandbox, SandboxDiedError
from quartet_server.wire.errors import ServingError

# What a schema costs cannot be told from its size. So each is first tried briefly among the small work, and only one
# that needs more is tried again among the large.
LIGHT_TRIAL = Allowance(0.05, 16 << 20, 16 << 20)
HEAVY_TRIAL_SECONDS = 5
HEAVY_TRIAL_BYTES = 128 << 20
MAX_VERDICTS = 2048  # each takes under a kilobyte


class _Verdicts:
    """What is wrong with each list of rules that was tried lately, or an empty text, by the list's digest."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._problems: OrderedDict[bytes, str] = OrderedDict()

    def find(self, digest: bytes) -> str | None:
        with self._lock:
            if digest in self._problems:
                self._problems.move_to_end(digest)
            return self._problems.get(digest)

    def keep(self, digest: bytes, problem: str) -> str:
        with self._lock:
            self._problems[digest] = problem
            if len(self._problems) > MAX_VERDICTS:
                self._problems.popitem(last=False)
        return problem


_server = ForkServer("quartet_server.gateway.text.schema_sandbox")
_verdicts = _Verdicts()


async def check_schemas(grammar: Grammar, memory: MemoryAccount) -> None:
    """Raises a 400 that names the field if a schema cannot be compiled, or not within the limits."""
    for param, rules in grammar.json_rules.items():
        digest = hashlib.sha256("\n".join(rules).encode()).digest()
        problem = _verdicts.find(digest)
        if problem is None:
            problem = await _find_problem(digest, rules, memory, param)
        if problem:
            raise cannot_enforce(param, re.sub(r"^at \S+ (failed to compile JSON schema: )?", "", problem))


async def _find_problem(digest: bytes, rules: list[str], memory: MemoryAccount, param: str) -> str:
    with suppress(SandboxDiedError):
        return await _try(digest, rules, LIGHT_TRIAL, sum(map(len, rules)))
    most_bytes = min(HEAVY_TRIAL_BYTES, memory.most // 3)
    allowance = Allowance(HEAVY_TRIAL_SECONDS, most_bytes, most_bytes)
    with suppress(SandboxDiedError):
        async with memory.borrowing(most_bytes, "Compiling the schema", param):
            return await _try(digest, rules, allowance, pools.MEDIUM_BYTES + 1)
    problem = (
        f"compiling it takes more than the limit of {allowance.seconds:g} s of processor time or "
        f"{most_bytes >> 20} MiB, or recurses too deeply. Simplify it."
    )
    return _verdicts.keep(digest, problem)


async def _try(digest: bytes, rules: list[str], allowance: Allowance, size: int) -> str:
    def verdict() -> str:
        problem = _verdicts.find(digest)  # another request may have brought the same while this one waited
        return _verdicts.keep(digest, sandbox.call(rules, allowance)) if problem is None else problem

    with closing(Sandbox(_server)) as sandbox:  # which also ends the trial if the client leaves
        try:
            return await pools.grammars.run(size, verdict)
        except NoSandboxError as error:
            raise ServingError(503, "No process could be started to compile the schema.") from error
