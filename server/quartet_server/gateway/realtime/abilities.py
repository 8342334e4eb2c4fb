"""What a session's model can do. A wrong wish is refused when it is made, and not at each later answer."""

from typing import Any

from quartet_server.gateway.realtime.config import SessionConfig, TranscriptionConfig
from quartet_server.gateway.realtime.history import Item
from quartet_server.gateway.realtime.work import SessionContext
from quartet_server.gateway.text.conversation import Image
from quartet_server.wire.errors import ServingError


def initial_settings(session: SessionContext, transcribes_only: bool) -> dict[str, Any]:
    speaks = session.dispatcher.catalog.settings(session.model).speak_with is not None
    return {
        "type": "transcription" if transcribes_only else "realtime",
        "model": session.alias or session.model,
        "output_modalities": ["audio" if speaks else "text"],
        "audio": {"input": {"turn_detection": {}, "transcription": {} if transcribes_only else None}},
    }


def check_config(session: SessionContext, config: SessionConfig) -> SessionConfig:
    """Returns the settings, with what their type implies."""
    name = session.alias or session.model
    if config.model not in (None, name, session.model) and not session.policy.is_gateway:  # whose alias it may be
        raise _refusal("model", f'this session\'s model is "{name}". For another, connect with `?model=`')
    if config.type == "transcription":
        heard = config.audio.input
        heard = heard.model_copy(update={"transcription": heard.transcription or TranscriptionConfig()})
        return config.model_copy(update={"audio": config.audio.model_copy(update={"input": heard})})
    catalog = session.dispatcher.catalog
    known = catalog.last_known(session.model)
    if known and known.card.task != "chat":
        raise _refusal("type", f'model "{name}" only transcribes')
    if config.speaks and catalog.settings(session.model).speak_with is None:
        raise _refusal("output_modalities", f'model "{name}" gives no audio, since it has no speakWith')
    return config.model_copy(update={"model": name})


def check_item(session: SessionContext, item: Item) -> None:
    if len(item.files) > (most := session.services.limiter.limits.media_items):
        raise _refusal("item.content", f"it has more than the limit of {most} images and recordings")
    known = session.dispatcher.catalog.last_known(session.model)
    if known and "image" not in known.card.media_tokens and any(isinstance(part, Image) for part in item.parts):
        raise _refusal("item.content", f'model "{session.model}" takes no images')
    if any(utterance.recording for utterance in item.utterances):
        check_hears(session)


def check_hears(session: SessionContext) -> None:
    catalog = session.dispatcher.catalog
    known = catalog.last_known(session.model)
    is_deaf = known and known.card.task == "chat" and "audio" not in known.card.media_tokens
    if is_deaf and catalog.settings(session.model).transcribe_with is None:
        raise _refusal("audio", f'model "{session.model}" takes no audio, since it has no transcribeWith')


def _refusal(param: str, problem: str) -> ServingError:
    return ServingError(400, f"`{param}`: {problem}.", code="invalid_value", param=param)
