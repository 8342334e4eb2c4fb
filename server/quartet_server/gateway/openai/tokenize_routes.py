"""`POST /tokenize` and `/detokenize`, in vLLM's shapes."""

from functools import partial

from pydantic import Field

from quartet_server.gateway import pools
from quartet_server.gateway.http.exchange import Exchange
from quartet_server.gateway.http.json_pieces import send_json
from quartet_server.gateway.http.validation import RequestSchema, TokenId
from quartet_server.gateway.openai.chat_messages import Message, links_in
from quartet_server.gateway.openai.chat_request import FIELD_NAMES, ChatRequest
from quartet_server.gateway.pipelines.chat import prompt_of
from quartet_server.gateway.routing.dispatch import Dispatcher
from quartet_server.gateway.text.prompts import fitted, make_prompt, raw_prompt
from quartet_server.gateway.text.served_model import ServedModel
from quartet_server.wire.errors import ServingError

_DECODING_BYTES = 256  # for each token: its spelling, and its part of the text and of that text's JSON
_CHAT_FIELDS = ("messages", "tools", "chat_template_kwargs")


class TokenizeRequest(ChatRequest):
    """A chat's whole body, so that it can be counted as it is, or else a `prompt`."""

    model: str = ""
    messages: list[Message] = Field([], fail_fast=True)
    prompt: str | None = None
    add_special_tokens: bool | None = None
    allow_special_tokens: bool = False
    return_token_strs: bool = False

    def check(self) -> None:
        super().check()
        if self.prompt is not None:
            for name in filter(partial(getattr, self), _CHAT_FIELDS):
                raise self.wrong(name, "it cannot go with `prompt`")
        elif not self.messages:
            raise self.wrong("prompt", "either it or `messages` is required")
        elif self.add_special_tokens or self.allow_special_tokens:
            name = "add_special_tokens" if self.add_special_tokens else "allow_special_tokens"
            raise self.wrong(name, "it cannot go with `messages`, whose special tokens are the chat template's")


class DetokenizeRequest(RequestSchema):
    """The body of `POST /detokenize`."""

    model: str = ""
    tokens: list[TokenId] = Field(fail_fast=True)


async def tokenize(dispatcher: Dispatcher, exchange: Exchange) -> None:
    """Answers with the tokens that the same prompt or messages would be given to the model as, however many."""
    request = await exchange.read(TokenizeRequest)
    model = await _model_with_tokenizer(dispatcher, request.model)
    if request.prompt is None:
        parts = (part for message in request.messages for part in message.content)
        await exchange.fetch(links_in(parts), FIELD_NAMES.messages)
        conversation = request.to_conversation()
        ids = await prompt_of(dispatcher, exchange.context, conversation)
    else:
        allow = request.flag(
            "allow_special_tokens", dispatcher.catalog.settings(model.name).defaults.allow_special_tokens
        )
        encode = partial(raw_prompt, model, request.prompt, allow, request.add_special_tokens is not False)
        ids = await make_prompt(exchange.context.memory, model, [request.prompt], "prompt", encode, must_fit=False)
        options = request.generation_options(request.max_completion_tokens or request.max_tokens, None)
        ids = fitted(model, ids, options.for_counting(), "prompt")
    spellings = map(model.tokenizer.spelling, ids) if request.return_token_strs else None
    body = {"count": len(ids), "max_model_len": model.card.context, "tokens": ids, "token_strs": spellings}
    await send_json(exchange, body)


async def detokenize(dispatcher: Dispatcher, exchange: Exchange) -> None:
    request = await exchange.read(DetokenizeRequest)
    model = await _model_with_tokenizer(dispatcher, request.model)
    exchange.context.memory.charge(len(request.tokens) * _DECODING_BYTES, "Decoding the tokens", "tokens")
    await send_json(exchange, {"prompt": await pools.prompts.run(len(request.tokens), _text_of, model, request.tokens)})


def _text_of(model: ServedModel, tokens: list[int]) -> str:
    unknown = next((token for token in tokens if model.tokenizer.spelling(token) is None), None)
    if unknown is not None:
        message = f'`tokens`: model "{model.name}" has no token {unknown}.'
        raise ServingError(400, message, code="invalid_value", param="tokens")
    return model.tokenizer.decode(tokens, skip_special_tokens=False)


async def _model_with_tokenizer(dispatcher: Dispatcher, name: str) -> ServedModel:
    model = await dispatcher.catalog.model(name, [])
    if not model.has_tokenizer:
        raise ServingError(400, f'Model "{name}" has no tokenizer.', code="invalid_value", param="model")
    return model
