"""`GET /v1/models` and `/v1/models/{model}`."""

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from quartet_server.gateway.http.auth import policy_of
from quartet_server.gateway.routing.catalog import Catalog
from quartet_server.wire.modalities import MODALITIES


async def list_models(catalog: Catalog, request: Request) -> Response:
    names = catalog.names_for(policy_of(request))
    return JSONResponse({"object": "list", "data": [_describe(catalog, name) for name in names]})


async def retrieve_model(catalog: Catalog, request: Request) -> Response:
    settings = catalog.settings(request.path_params["model"], policy_of(request))
    return JSONResponse(_describe(catalog, settings.name))


def _describe(catalog: Catalog, name: str) -> dict[str, object]:
    """Returns a model's entry, which says what the model can do once its card is known."""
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
    return entry
