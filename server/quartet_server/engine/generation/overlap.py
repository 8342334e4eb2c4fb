"""Overlap scheduling: giving an asynchronous device the next step before the host has read this step's tokens.

The sampled ids stay on the device, as the next step's input, so the device computes while the host emits tokens. That
works only if the next step is known without those tokens: the same sequences, one row each. A sequence that turns out
to have ended has then had one row computed for nothing.
"""

from quartet_server.engine.generation.batching import ForwardPass
from quartet_server.engine.generation.scheduler import Chunk, Scheduler
from quartet_server.wire.engine_events import Handoff


def reserve_next_step(chunks: list[Chunk], scheduler: Scheduler, can_rewind: bool) -> bool:
    """Tells whether the next step will decode these sequences again, unless one ends, and if so gets them pages."""
    if len(chunks) != sum(sequence.is_ready for sequence in scheduler.running.values()):
        return False  # another sequence is waiting to join
    if not all(sequence.handoff is Handoff.NONE and sequence.pending == 1 for sequence, _ in chunks):
        return False  # not all of them are decoding
    if not can_rewind and any(sequence.matcher for sequence, _ in chunks):
        return False  # a row whose mask is late is computed again, which a recurrent state does not allow
    if not any(len(sequence.tokens) + 1 < sequence.max_length for sequence, _ in chunks):
        return False  # this step ends them all
    return all(scheduler.reserve_ahead(sequence, 1) for sequence, _ in chunks)


def without_departed(launched: ForwardPass, scheduler: Scheduler) -> ForwardPass | None:
    """Drops from a launched pass the sequences that have left, or whose masks are late. Returns None if none remain.

    The device still writes their rows' KV, to pages that are now free. It works in order, so that write comes before
    anything that a page's next user stores there.
    """
    assert launched.outputs is not None
    rows = [
        row
        for row, (sequence, _) in enumerate(launched.chunks)
        if scheduler.running.get(sequence.id) is sequence and sequence.is_ready
    ]
    if len(rows) == len(launched.chunks):
        return launched
    if not rows:
        return None
    return ForwardPass([launched.chunks[row] for row in rows], launched.outputs[rows])
