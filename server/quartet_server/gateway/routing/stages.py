"""Which stages a request, or a model, cannot do without.

Prefill is never listed for a generation, because decode can stand in for it. The order matters only to error messages,
which name the first stage that has no pod.
"""

from collections.abc import Iterable

from quartet_server.contract.roles import Role
from quartet_server.contract.settings import Task
from quartet_server.wire.messages import Card
from quartet_server.wire.modalities import MODALITIES, MediaKind

_ANSWERING_STAGES: dict[Task, Role] = {
    "chat": Role.DECODE,
    "transcribe": Role.DECODE,
    "speak": Role.AUDIO,
    "embed": Role.PREFILL,
    "rerank": Role.PREFILL,
    "classify": Role.PREFILL,
}


def request_stages(task: Task, media: Iterable[MediaKind] = ()) -> list[Role]:
    """Returns the stages that a request with these kinds of media needs, as far as is known without a model's card."""
    return [*_encoder_stages(media), _ANSWERING_STAGES[task]]


def model_stages(card: Card) -> list[Role]:
    """Returns the stages that a model needs in order to answer every request that it takes."""
    answering = _ANSWERING_STAGES[card.task]
    if card.speech and card.speech.talker:
        return [Role.DECODE, answering]
    if answering is Role.DECODE:
        return [answering, *_encoder_stages(encoded_media(card))]
    return [answering]


def encoded_media(card: Card) -> list[MediaKind]:
    """Returns the kinds of media for which the model has an encoder of its own."""
    return ["audio"] if card.transcription else list(card.media_tokens)


def _encoder_stages(media: Iterable[MediaKind]) -> list[Role]:
    """Returns the stage of each kind of media once, in the order in which the kinds first come."""
    return list(dict.fromkeys(MODALITIES[kind].stage for kind in media))
