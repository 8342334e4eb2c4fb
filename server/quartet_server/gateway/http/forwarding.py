"""Hands a request for an alias to one of its targets, in this resource or in another."""

import asyncio
import hashlib
import io
import os
from collections import Counter
from typing import Any

import aiohttp
import msgspec

from quartet_server.contract.settings import AliasTarget
from quartet_server.gateway.http import relay
from quartet_server.gateway.http.exchange import Exchange
from quartet_server.gateway.http.relay import Head, Part, Progress
from quartet_server.gateway.http.validation import FORM, RequestSchema
from quartet_server.gateway.routing.names import ModelNames
from quartet_server.gateway.routing.peers import REFUSALS, Peers, TargetError, unreachable
from quartet_server.gateway.routing.splitting import conversation_key
from quartet_server.wire.frames import message_in, read_frame

RETRY_SECONDS = (0.0, 0.2, 1.0)
"""The waits before each try of a target. A Service may still send a connection to a gateway that has gone."""

_decoder = msgspec.msgpack.Decoder(relay.Relayed)


async def follow_alias(names: ModelNames, exchange: Exchange, schema: type[RequestSchema], alias: str) -> bool:
    """Chooses the alias's target. Returns True if that is in another resource, and has answered.

    Otherwise the request now names a model of this one. A target that does not take the request passes it to the next.
    """
    conversation = await exchange.work_on_body(_conversation_of, exchange, schema)
    if alias not in names.aliases:  # it has been removed meanwhile
        names.check(alias, exchange.context.policy)
        exchange.model = alias
        return False
    exchange.alias = alias
    *preferred, last = names.targets(alias, conversation)
    for target in preferred:
        try:
            return await _hand_to(names.peers, exchange, schema, target)
        except TargetError:
            if exchange.has_begun:
                raise
            exchange.context.usage.waive()
    return await _hand_to(names.peers, exchange, schema, last)


def _conversation_of(exchange: Exchange, schema: type[RequestSchema]) -> bytes:
    """A request that is no part of a conversation is one of its own."""
    named = exchange.values.get("prompt_cache_key")
    if isinstance(named, str) and named:
        return hashlib.sha256(named.encode()).digest()
    return conversation_key(exchange.values.get(schema.HISTORY_FIELD)) or os.urandom(16)


async def _hand_to(peers: Peers, exchange: Exchange, schema: type[RequestSchema], target: AliasTarget) -> bool:
    exchange.values["model"] = target.model
    exchange.model = target.name
    if not target.deployment:
        return False
    values = exchange.values
    encoded = None if schema.MEDIA_TYPE == FORM else await exchange.work_on_body(msgspec.json.encode, values)
    for seconds in RETRY_SECONDS:
        await asyncio.sleep(seconds)
        body = (
            _form(values)
            if encoded is None
            else aiohttp.BytesIOPayload(io.BytesIO(encoded), content_type=schema.MEDIA_TYPE)
        )
        try:
            async with peers.call(target, exchange.path, body, exchange.context.policy.salted("")) as response:
                await _pass_on(response, exchange, target)
        except (aiohttp.ClientError, OSError, asyncio.IncompleteReadError) as error:
            if exchange.has_begun:
                raise TargetError(target, "its gateway was lost") from error
            if isinstance(error, TimeoutError):
                break
        else:
            return True
    raise unreachable(target)


async def _pass_on(response: aiohttp.ClientResponse, exchange: Exchange, target: AliasTarget) -> None:
    if response.content_type != relay.MEDIA_TYPE:
        raise TargetError(target, "its gateway is of a release that has no aliases")
    usage = exchange.context.usage
    while True:
        message: relay.Relayed = message_in(await read_frame(response.content), _decoder)
        if isinstance(message, Head):
            if message.status in REFUSALS:
                raise TargetError(target, REFUSALS[message.status])
            await exchange.begin_relayed(message.status, message.headers)
            continue
        progress = message if isinstance(message, Progress) else message.progress
        usage.tokens = Counter(progress.tokens)
        usage.audio_seconds = progress.audio_seconds
        if isinstance(message, Part) and message.is_last:
            await exchange.end_stream(message.data, progress.status)
            return
        if isinstance(message, Part):
            await exchange.stream(message.data)


def _form(values: dict[str, Any]) -> aiohttp.Payload:
    form = aiohttp.FormData(default_to_multipart=True)
    for name, value in values.items():
        for item in value if isinstance(value, list) else [value]:
            field_name = f"{name}[]" if isinstance(value, list) else name
            if isinstance(item, bytes):
                form.add_field(field_name, io.BytesIO(item), filename=name)
            else:
                form.add_field(field_name, item)
    return form()
