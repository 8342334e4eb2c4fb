"""Speculative decoding: filling a step's spare rows with draft tokens, which the generator then verifies.

A step with few rows spends its time reading the weights, so a few more rows cost next to nothing.
"""

from quartet_server.engine.generation.scheduler import Chunk, Scheduler
from quartet_server.wire.engine_events import Handoff


def add_draft_tokens(chunks: list[Chunk], cheap_rows: int, scheduler: Scheduler) -> None:
    """Lengthens the chunks of decoding sequences, in place, until the step has at most `cheap_rows` rows."""
    spare_rows = cheap_rows - sum(rows for _, rows in chunks)
    for index, (sequence, rows) in enumerate(chunks):
        sequence.draft_tokens = []
        if not sequence.proposer or sequence.handoff is not Handoff.NONE or sequence.pending != 1:
            continue
        # The remaining chunks share the spare rows evenly. If that gives each less than one, the first takes them.
        share = spare_rows // (len(chunks) - index) or spare_rows
        left_in_segment = sequence.segment_end - len(sequence.tokens) - 1
        draft_tokens = sequence.proposer.propose(sequence.tokens, min(share, left_in_segment))
        if draft_tokens and scheduler.reserve_ahead(sequence, len(draft_tokens)):
            sequence.draft_tokens = draft_tokens
            chunks[index] = Chunk(sequence, rows + len(draft_tokens))
            spare_rows -= len(draft_tokens)
