"""`GET /v1/models` and `/v1/models/{model}`."""

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from quartet_server.gateway.callers import CallerPolicy
from quartet_server.gateway.http.auth import policy_of
from quartet_server.gateway.routing.names import ModelNames
from quartet_server.wire.modalities import MODALITIES


async def list_models(names: ModelNames, request: Request) -> Response:
    policy = policy_of(request)
    return JSONResponse({"object": "list", "data": [_entry(names, name, policy) for name in names.visible_to(policy)]})


async def retrieve_model(names: ModelNames, request: Request) -> Response:
    return JSONResponse(_entry(names, request.path_params["model"], policy_of(request)))


def _entry(names: ModelNames, name: str, policy: CallerPolicy) -> dict[str, object]:
    """An alias is described as the target that gets most of its requests."""
    if not names.is_alias(name, policy):
        names.check(name, policy)
        return _describe(names, name, policy)
    target = names.main_target(name)
    of_target = names.peers.model(target).description if target.deployment else _describe(names, target.model, policy)
    own = {"id": name, "object": "model", "created": names.catalog.created, "owned_by": "quartet"}
    return of_target | own | {"root": target.name, "state": names.availability(target).state}


def _describe(names: ModelNames, name: str, policy: CallerPolicy) -> dict[str, object]:
    """Returns a model's entry, which says what the model can do once its card is known."""
    catalog = names.catalog
    settings = catalog.settings(name)
    entry: dict[str, object] = {
        "id": name,
        "object": "model",
        "created": catalog.created,
        "owned_by": "quartet",
        "state": catalog.availability(name).state,
    }
    parent = catalog.parent_of(name)
    if parent:
        entry |= {"parent": parent, "root": name}
    model = catalog.last_known(name)
    if model is None:
        return entry
    card = model.card
    entry["task"] = card.task
    if card.task == "chat":
        kinds = [*card.media_tokens, *(["audio"] if settings.transcribe_with else [])]
        entry["max_model_len"] = card.context
        entry["input_modalities"] = [
            "text",
            *(kind for kind in MODALITIES if kind in kinds),
        ]
        entry["output_modalities"] = ["text", "audio"] if settings.speak_with else ["text"]
        transcriber = settings.transcribe_with
        if transcriber and policy.may_use(transcriber) and not policy.is_gateway:  # whose clients could not name it
            entry["transcribe_with"] = transcriber
    return entry
