"""When a draining model's generations are paused, so that a model which waits for its room gets a turn.

A swap costs a load, and a paused generation has its KV computed again. A turn that ended before it had paid for those
would leave two models swapping for ever, and neither would answer.
"""

from quartet_server.worker.residency.snapshot import GenerationSnapshot, ModelSnapshot

DRAIN_SECONDS = 5
"""How long a draining model's requests have to finish by themselves."""
TURN_PER_LOAD = 3
"""A model's turn lasts at least this many times as long as its load took."""
LONGEST_PAYBACK_SECONDS = 60
"""No cost lengthens a turn by more than this, or the requests that wait for its end would time out."""


def generations_to_pause(model: ModelSnapshot, now: float) -> tuple[GenerationSnapshot, ...]:
    """The generations whose turn is over. Each of the others will be among them within a bounded time."""
    paid_for_load_at = model.loaded_at + min(TURN_PER_LOAD * model.load_seconds, LONGEST_PAYBACK_SECONDS)
    if not model.draining or now < max(model.draining_since + DRAIN_SECONDS, paid_for_load_at):
        return ()
    return tuple(generation for generation in model.generations if _has_paid_for_its_prompt(generation, now))


def _has_paid_for_its_prompt(generation: GenerationSnapshot, now: float) -> bool:
    """Tells whether the generation has run for as long as its first token took, or has cost nothing yet."""
    if generation.admitted_at is None:
        return True
    if generation.first_tokens_at is None:
        return False
    prompt_seconds = generation.first_tokens_at - generation.admitted_at
    return now - generation.first_tokens_at >= min(prompt_seconds, LONGEST_PAYBACK_SECONDS)
