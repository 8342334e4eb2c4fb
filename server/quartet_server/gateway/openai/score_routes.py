"""`POST /v1/embeddings`, `/v1/rerank` and `/v1/classify`."""

import asyncio
import base64
import math
import struct
import uuid
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from quartet_server.contract.roles import Role
from quartet_server.contract.settings import Task
from quartet_server.gateway.http.exchange import Exchange, json_response
from quartet_server.gateway.openai.score_requests import ClassifyRequest, EmbeddingRequest, RerankRequest, ScoreRequest
from quartet_server.gateway.pipelines.scoring import Inputs
from quartet_server.gateway.routing.dispatch import Dispatcher
from quartet_server.gateway.routing.failover import persist
from quartet_server.gateway.text.prompts import require_task
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import ScoringCard

R = TypeVar("R", bound=ScoreRequest)

HYPOTHESIS = "This example is {}."  # as in transformers' pipeline

Row = Sequence[float]


class Route(NamedTuple):
    """The two steps of a route, before and after the model's pass. Both run off the event loop."""

    task: Task
    param: str
    fill: Callable[..., None]
    shape: Callable[..., dict[str, object]]


async def answer(kind: type[R], dispatcher: Dispatcher, exchange: Exchange) -> None:
    request, route = await asyncio.to_thread(exchange.parse, kind), _ROUTES[kind]
    exchange.model = dispatcher.catalog.settings(request.model).name

    async def attempt() -> tuple[Inputs, ScoringCard, list[bytes]]:
        model = await dispatcher.catalog.model(request.model, [Role.PREFILL])
        require_task(model, route.task)
        inputs, card = Inputs(model, request.truncate, route.param), model.card.scoring or ScoringCard()
        await asyncio.to_thread(route.fill, request, card, inputs)
        return inputs, card, await dispatcher.score(model, inputs.request())

    inputs, card, rows = await persist(dispatcher, request.model, attempt)
    exchange.metrics.tokens.labels(exchange.model, "prompt").inc(inputs.tokens)
    common = {"model": request.model, "usage": {"prompt_tokens": inputs.tokens, "total_tokens": inputs.tokens}}
    floats = (struct.unpack(f"<{len(row) // 4}f", row) for row in rows)
    await exchange.respond(await asyncio.to_thread(lambda: json_response(route.shape(request, card, floats) | common)))


def _fill_embedding(request: EmbeddingRequest, card: ScoringCard, inputs: Inputs) -> None:
    for number, text in enumerate(request.input):
        text = (card.prefix + text).strip()
        inputs.add(number, text.lower() if card.lower_case else text)


def _embeddings(request: EmbeddingRequest, card: ScoringCard, rows: Iterable[Row]) -> dict[str, object]:
    def encoded(row: Row) -> object:
        if request.dimensions and request.dimensions > len(row):
            message = f'`dimensions` is above the {len(row)} that model "{request.model}" has.'
            raise ServingError(400, message, code="invalid_value", param="dimensions")
        if request.dimensions:
            length = (math.hypot(*row[: request.dimensions]) or 1) if card.normalized else 1
            row = [value / length for value in row[: request.dimensions]]
        if request.encoding_format == "base64":
            return base64.b64encode(struct.pack(f"<{len(row)}f", *row)).decode()
        return row

    data = [{"object": "embedding", "index": number, "embedding": encoded(row)} for number, row in enumerate(rows)]
    return {"object": "list", "data": data}


def _fill_rerank(request: RerankRequest, _: ScoringCard, inputs: Inputs) -> None:
    for number, document in enumerate(request.documents):
        inputs.add(number, request.query, document)


def _ranking(request: RerankRequest, _: ScoringCard, rows: Iterable[Row]) -> dict[str, object]:
    logits = [row[0] if len(row) == 1 else row[1] - row[0] for row in rows]
    results = [
        {"index": number, "relevance_score": _sigmoid(logits[number])}
        | ({"document": {"text": request.documents[number]}} if request.return_documents else {})
        for number in sorted(range(len(logits)), key=lambda number: -logits[number])[: request.top_n]
    ]
    return {"id": f"rerank-{uuid.uuid4().hex}", "results": results}


def _fill_classify(request: ClassifyRequest, card: ScoringCard, inputs: Inputs) -> None:
    by_entailment = bool(request.labels) and _entailment(card) is not None
    if bool(request.labels) != bool(card.label_marks or by_entailment):
        problem = f"knows only its own: {', '.join(card.labels[:20])}" if request.labels else "has none of its own"
        raise ServingError(400, f'`labels`: model "{request.model}" {problem}.', code="invalid_value", param="labels")
    if request.hypothesis_template and not by_entailment:
        message = "`hypothesis_template` needs `labels`, and a model that knows entailment."
        raise ServingError(400, message, code="invalid_value", param="hypothesis_template")
    for number, text in enumerate(request.input):
        if card.label_marks:
            inputs.add_labelled(number, text, request.labels, card.label_marks, card.labels_first)
        elif by_entailment:
            for label in request.labels:
                inputs.add(number, text, (request.hypothesis_template or HYPOTHESIS).replace("{}", label))
        else:
            inputs.add(number, text)


def _classes(request: ClassifyRequest, card: ScoringCard, rows: Iterable[Row]) -> dict[str, object]:
    labels = request.labels or card.labels
    each_alone = len(labels) == 1 or (card.multi_label if request.multi_label is None else request.multi_label)
    if request.labels and (yes := _entailment(card)) is not None:
        no = -1 if yes == 0 else 0
        logits = [row[yes] - row[no] if each_alone else row[yes] for row in rows]
        rows = [logits[start : start + len(labels)] for start in range(0, len(logits), len(labels))]
    data = []
    for number, row in enumerate(rows):
        scores = zip(labels, map(_sigmoid, row) if each_alone else _softmax(row), strict=True)
        ranked = [{"label": label, "score": score} for label, score in sorted(scores, key=lambda pair: -pair[1])]
        data.append({"object": "classification", "index": number, **ranked[0], "scores": ranked})
    return {"object": "list", "data": data}


def _entailment(card: ScoringCard) -> int | None:
    return next((index for index, label in enumerate(card.labels) if label.lower().startswith("entail")), None)


def _sigmoid(logit: float) -> float:
    return _softmax([logit, 0])[0]


def _softmax(logits: Row) -> list[float]:
    top = max(logits)
    total = sum(weights := [math.exp(logit - top) for logit in logits])
    return [weight / total for weight in weights]


_ROUTES: dict[type[ScoreRequest], Route] = {
    EmbeddingRequest: Route("embed", "input", _fill_embedding, _embeddings),
    RerankRequest: Route("rerank", "documents", _fill_rerank, _ranking),
    ClassifyRequest: Route("classify", "input", _fill_classify, _classes),
}
