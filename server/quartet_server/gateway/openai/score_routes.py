"""`POST /v1/embeddings`, `/v1/rerank` and `/v1/classify`."""

import base64
import math
import struct
import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

from quartet_server.contract.settings import Task
from quartet_server.gateway.http.exchange import Exchange
from quartet_server.gateway.http.json_pieces import send_json
from quartet_server.gateway.openai.score_requests import (
    ClassifyRequest,
    CohereRerankRequest,
    EmbeddingRequest,
    RerankRequest,
    ScoreRequest,
)
from quartet_server.gateway.pipelines.scoring import ScoringInputs, ScoringJob, score
from quartet_server.gateway.routing.dispatch import Dispatcher
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import ScoreActivation, ScoringCard

Body = TypeVar("Body", bound=ScoreRequest)

DEFAULT_HYPOTHESIS = "This example is {}."  # as in transformers' pipeline

Row = Sequence[float]
"""The model's output for one input: an embedding, or logits."""


@dataclass(frozen=True)
class _ScoringHandler(Generic[Body]):
    """Handles a route by its two steps, before and after the model's pass."""

    body: type[Body]
    task: Task
    param: str
    """The field that holds the texts."""
    add_inputs: Callable[[Body, ScoringInputs], None]
    shape: Callable[[Body, ScoringCard, Iterable[Row]], dict[str, object]]
    """Returns the answer, whose long lists are iterators, as `send_json` takes."""

    async def __call__(self, dispatcher: Dispatcher, exchange: Exchange) -> None:
        request = await exchange.read(self.body)
        settings = dispatcher.catalog.settings(request.model)
        job = ScoringJob(
            model=request.model,
            task=self.task,
            texts=getattr(request, self.param),
            shared_texts=request.shared_texts,
            add_inputs=partial(self.add_inputs, request),
            truncate=request.truncates(settings.defaults.truncate),
            param=self.param,
            prompt=request.prompt_choice,
            most_tokens=None if request.truncate_prompt_tokens == -1 else request.truncate_prompt_tokens,
        )
        inputs, rows = await score(dispatcher, exchange.context, job)
        usage = {"prompt_tokens": inputs.token_count, "total_tokens": inputs.token_count}
        await send_json(exchange, self.shape(request, inputs.card, rows) | {"model": request.model, "usage": usage})


def _add_embedding_inputs(request: EmbeddingRequest, inputs: ScoringInputs) -> None:
    for number, text in enumerate(request.input):
        inputs.add(number, text)


def _embeddings(request: EmbeddingRequest, card: ScoringCard, rows: Iterable[Row]) -> dict[str, object]:
    data = (
        {"object": "embedding", "index": number, "embedding": _embedding(request, card, row)}
        for number, row in enumerate(rows)
    )
    return {"object": "list", "data": data}


def _embedding(request: EmbeddingRequest, card: ScoringCard, row: Row) -> Row | str:
    """Returns one embedding with the dimensions and in the encoding that the request asks for."""
    if request.dimensions:
        if request.dimensions > len(row):
            message = f'`dimensions` is above the {len(row)} that model "{request.model}" has.'
            raise ServingError(400, message, code="invalid_value", param="dimensions")
        row = row[: request.dimensions]
        if card.normalized:
            norm = math.hypot(*row) or 1
            row = [value / norm for value in row]
    if request.encoding_format == "base64":
        return base64.b64encode(struct.pack(f"<{len(row)}f", *row)).decode()
    return row


def _add_rerank_inputs(request: RerankRequest, inputs: ScoringInputs) -> None:
    inputs.add_pairs(request.query, list(enumerate(request.documents)), request.max_tokens_per_doc)


def _ranking(request: RerankRequest, card: ScoringCard, rows: Iterable[Row]) -> dict[str, object]:
    # A model has one logit for relevance, or one against it and one for it.
    logits = [row[0] if len(row) == 1 else row[1] - row[0] for row in rows]
    best_first = sorted(range(len(logits)), key=lambda number: -logits[number])
    results = []
    for number in best_first[: request.top_n]:
        relevance = logits[number] if request.raw_scores else _ACTIVATIONS[card.activation](logits[number])
        result: dict[str, object] = {"index": number, "relevance_score": relevance}
        if request.return_documents:
            result["document"] = {"text": request.documents[number]}
        results.append(result)
    return {"id": f"rerank-{uuid.uuid4().hex}", "results": iter(results)}


def _cohere_ranking(request: CohereRerankRequest, card: ScoringCard, rows: Iterable[Row]) -> dict[str, object]:
    return _ranking(request, card, rows) | {"meta": {"api_version": {"version": "2"}}}


def _add_classify_inputs(request: ClassifyRequest, inputs: ScoringInputs) -> None:
    """Adds the texts in the way that the model takes labels.

    A model reads the caller's labels beside the text (GLiClass), judges a hypothesis for each of them (entailment), or
    has fixed labels of its own.
    """
    card = inputs.card
    by_entailment = bool(request.labels) and _entailment_index(card) is not None
    if bool(request.labels) != bool(card.label_marks or by_entailment):
        problem = f"knows only its own: {', '.join(card.labels[:20])}" if request.labels else "has none of its own"
        raise ServingError(400, f'`labels`: model "{request.model}" {problem}.', code="invalid_value", param="labels")
    if request.hypothesis_template and not by_entailment:
        message = "`hypothesis_template` needs `labels`, and a model that knows entailment."
        raise ServingError(400, message, code="invalid_value", param="hypothesis_template")
    if by_entailment:
        inputs.check_room(len(request.input) * len(request.labels))
    template = request.hypothesis_template or DEFAULT_HYPOTHESIS
    hypotheses = [template.replace("{}", label) for label in request.labels]
    for number, text in enumerate(request.input):
        if card.label_marks:
            inputs.add_labelled(number, text, request.labels)
        elif by_entailment:
            inputs.add_pairs(text, [(number, hypothesis) for hypothesis in hypotheses])
        else:
            inputs.add(number, text)


def _classes(request: ClassifyRequest, card: ScoringCard, rows: Iterable[Row]) -> dict[str, object]:
    labels = request.labels or card.labels
    multi_label = card.multi_label if request.multi_label is None else request.multi_label
    independent = multi_label or len(labels) == 1
    entailment = _entailment_index(card)
    if request.labels and entailment is not None:
        # There is a row for each text and label. They become a row for each text, with a logit for each label.
        contradiction = -1 if entailment == 0 else 0
        logits = [row[entailment] - row[contradiction] if independent else row[entailment] for row in rows]
        rows = [logits[start : start + len(labels)] for start in range(0, len(logits), len(labels))]
    data = (_classification(number, labels, row, independent) for number, row in enumerate(rows))
    return {"object": "list", "data": data}


def _classification(number: int, labels: list[str], logits: Row, independent: bool) -> dict[str, object]:
    probabilities = [_sigmoid(logit) for logit in logits] if independent else _softmax(logits)
    best_first = sorted(zip(labels, probabilities, strict=True), key=lambda pair: -pair[1])
    scores = [{"label": label, "score": probability} for label, probability in best_first]
    return {"object": "classification", "index": number, **scores[0], "scores": scores}


def _entailment_index(card: ScoringCard) -> int | None:
    return next((index for index, label in enumerate(card.labels) if label.lower().startswith("entail")), None)


def _sigmoid(logit: float) -> float:
    return _softmax([logit, 0])[0]


def _softmax(logits: Row) -> list[float]:
    largest = max(logits)
    weights = [math.exp(logit - largest) for logit in logits]
    total = sum(weights)
    return [weight / total for weight in weights]


_ACTIVATIONS: dict[ScoreActivation, Callable[[float], float]] = {
    "Sigmoid": _sigmoid,
    "Tanh": math.tanh,
    "ReLU": lambda logit: max(logit, 0.0),
    "Softplus": lambda logit: max(logit, 0.0) + math.log1p(math.exp(-abs(logit))),
}

embed = _ScoringHandler(EmbeddingRequest, "embed", "input", _add_embedding_inputs, _embeddings)
rerank = _ScoringHandler(RerankRequest, "rerank", "documents", _add_rerank_inputs, _ranking)
cohere_rerank = _ScoringHandler(CohereRerankRequest, "rerank", "documents", _add_rerank_inputs, _cohere_ranking)
classify = _ScoringHandler(ClassifyRequest, "classify", "input", _add_classify_inputs, _classes)
