"""Turns what goes wrong in a load into a `Failure`, on which all of a replica's ranks agree."""

import logging
from collections.abc import Callable
from typing import TypeVar

from quartet_server.distributed.group import TensorParallelGroup
from quartet_server.engine.oom import is_out_of_memory
from quartet_server.models.errors import LoadError
from quartet_server.models.failures import explain
from quartet_server.wire.messages import Failure
from quartet_server.wire.rank_messages import REFUSED_CHECKPOINT

T = TypeVar("T")

log = logging.getLogger(__name__)


def result_or_failure(work: Callable[[], T]) -> T | Failure:
    """Runs `work`. A `LoadError` already says what is wrong, and any other error is logged with its traceback."""
    try:
        return work()
    except LoadError as error:
        return Failure(503, str(error), REFUSED_CHECKPOINT)
    except Exception as error:
        log.exception("A model failed to load.")
        return Failure(503, explain(error), "out_of_memory" if is_out_of_memory(error) else None)


def on_all_ranks_or_none(tp_group: TensorParallelGroup, work: Callable[[], T | Failure]) -> T | Failure:
    """Runs `work`, and returns a failure on every rank if it failed on any, so that the ranks stay in step.

    The work itself must not talk to the other ranks.
    """
    result = result_or_failure(work)
    problem = (result.message, result.code) if isinstance(result, Failure) else None
    for rank_problem in tp_group.all_gather(problem):
        if rank_problem:
            return Failure(503, *rank_problem)
    return result
