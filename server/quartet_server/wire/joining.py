"""Joining a stream's waiting tokens into one message. A write costs far more than a token does, at every hop."""

from quartet_server.wire.messages import Tokens

MOST_JOINED_TOKENS = 64


def can_join(earlier: Tokens, later: Tokens) -> bool:
    """Frames of speech stay apart, since each one's sound is made from the frames before it."""
    if earlier.finish or len(earlier.ids) + len(later.ids) > MOST_JOINED_TOKENS:
        return False
    return not (earlier.latents or earlier.sound or later.latents or later.sound)


def join(earlier: Tokens, later: Tokens) -> Tokens:
    return Tokens(
        earlier.ids + later.ids,
        later.finish,
        earlier.cached,
        earlier.logprobs + later.logprobs,
        prompt_logprobs=earlier.prompt_logprobs,
        ticks=later.ticks,
    )
