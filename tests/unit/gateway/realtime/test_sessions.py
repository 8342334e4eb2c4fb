"""Who may open a session, what bounds it, and how it ends."""

import asyncio
import base64
import contextlib
import json
import socket

import aiohttp
import pytest

from quartet_server.contract.limits import Limits
from quartet_server.contract.settings import AliasTarget, CallerSettings
from quartet_server.gateway import app
from quartet_server.gateway.http import keys
from quartet_server.gateway.realtime import connection
from quartet_server.runtime import websocket_connections
from tests.support.deployment import samples
from tests.unit.gateway.agents.scripted_agent import MODEL
from tests.unit.gateway.realtime.calls import Talker, calling, connect, said, silence, talking_gateway, tone
from tests.unit.gateway.scripted import until

pytestmark = pytest.mark.timeout(60)

ANSWER = "Well, the cat sat on the mat."
KEY = "a/key=="


async def refusal(gateway, query=f"model={MODEL}", **options):
    with pytest.raises(aiohttp.WSServerHandshakeError) as refused:
        await gateway.http.ws_connect(f"/v1/realtime?{query}", **options)
    return refused.value.status


async def metric(gateway, name, **labels):
    return sum(samples((await gateway.get("/metrics")).text, f"quartet_gateway_{name}", **labels))


async def test_a_key_comes_in_a_header_or_a_subprotocol_and_a_page_must_be_of_an_allowed_origin(tmp_path):
    (tmp_path / "team").write_text(f"plain\n{KEY}")
    fields = {"api_key_folder": str(tmp_path), "allowed_origins": ["https://app.example"]}
    coded = base64.urlsafe_b64encode(KEY.encode()).decode().rstrip("=")
    async with talking_gateway(Talker(ANSWER), **fields) as gateway:
        for options in (
            {"headers": {"authorization": f"Bearer {KEY}"}},
            {"protocols": ["realtime", "openai-insecure-api-key.plain"], "origin": "https://app.example"},
            {"protocols": ["realtime", f"quartet-api-key.{coded}"], "origin": gateway.url},
        ):
            async with connect(gateway, **options) as session:
                assert session.socket.protocol == ("realtime" if "protocols" in options else None)
        with_key = {"headers": {"x-api-key": "plain"}}
        assert await refusal(gateway) == 401
        assert (
            await refusal(gateway, protocols=["realtime", "openai-insecure-api-key.wrong", "quartet-api-key.!"]) == 401
        )
        assert await refusal(gateway, origin="https://other.example", **with_key) == 403
        assert await refusal(gateway, "model=missing", **with_key) == 404
        async with gateway.http.get("/v1/realtime", **with_key) as response:
            assert response.status == 426
        await gateway.shows("/metrics", 'requests_total{model="org/chat",route="realtime",status="200"} 3')
        assert await metric(gateway, "realtime_sessions") == await metric(gateway, "memory_held_bytes") == 0


async def test_each_answer_counts_against_the_callers_limits_and_a_key_that_is_taken_away_ends_it(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(keys, "REREAD_SECONDS", 0)
    (tmp_path / "team").write_text("key")
    fields = {"api_key_folder": str(tmp_path), "callers": [CallerSettings(name="team", requests_per_minute=2)]}
    worker = Talker(ANSWER)
    options = {"headers": {"x-api-key": "key"}}
    async with talking_gateway(worker, **fields) as gateway, connect(gateway, **options) as session:
        assert said(await session.ask("Why?")) == ANSWER
        assert session.of_type("rate_limits.updated")[0]["rate_limits"][0]["remaining"] == 0
        assert (await session.ask("Why?"))["status_details"]["error"]["code"] == "rate_limit_exceeded"
        assert len(worker.generations) == 1
        assert await refusal(gateway, **options) == 429
        (tmp_path / "team").write_text("another")
        assert (await session.closing())[0] == 1008


WRONG_EVENTS = [
    ("not JSON", "invalid_json", None),
    (b"\x00\x01", "invalid_json", None),
    ("[" * 100_000, None, None),
    ({"type": ["x"]}, "invalid_value", "type"),
    ({"type": "input_audio_buffer.append", "audio": "!"}, "invalid_value", "audio"),
    ({"type": "input_audio_buffer.append"}, "missing_required_parameter", "audio"),
    ({"type": "input_audio_buffer.commit"}, "input_audio_buffer_commit_empty", None),
    ({"type": "session.update", "session": {"voice": "alloy"}}, "unsupported_parameter", "session.voice"),
    ({"type": "session.update", "session": {"model": "other"}}, "invalid_value", "session.model"),
    ({"type": "session.update", "session": {"audio": 3}}, "invalid_value", "session.audio"),
    (
        {"type": "session.update", "session": {"instructions": "Lost", "audio": {"input": {"format": {"rate": 8000}}}}},
        "invalid_value",
        "session.audio.input.format.rate",
    ),
    (
        {"type": "session.update", "session": {"audio": {"input": {"transcription": {"language": "klingon"}}}}},
        "unsupported_language",
        "session.audio.input.transcription.language",
    ),
    ({"type": "conversation.item.create", "item": {"type": "message"}}, "invalid_value", "item.role"),
    (
        {"type": "conversation.item.create", "item": {"role": "user", "id": "a"}},
        "item_create_duplicate_item_id",
        "item.id",
    ),
    (
        {"type": "conversation.item.create", "item": {"role": "user"}, "previous_item_id": "x"},
        "item_not_found",
        "previous_item_id",
    ),
    ({"type": "conversation.item.retrieve", "item_id": "x"}, "item_retrieve_invalid_item_id", "item_id"),
    (
        {"type": "conversation.item.truncate", "item_id": "a", "audio_end_ms": 1},
        "unsupported_content_type",
        "content_index",
    ),
    (
        {"type": "response.create", "response": {"tool_choice": {"type": "function"}}},
        "invalid_value",
        "response.tool_choice",
    ),
    ({"type": "response.cancel"}, "response_cancel_not_active", None),
]


async def test_a_wrong_event_gets_an_error_and_changes_nothing():
    worker = Talker(ANSWER)
    async with calling(worker) as session:
        await session.write("Why?", id="a")
        for event, code, param in WRONG_EVENTS:
            if isinstance(event, bytes):
                await session.socket.send_bytes(event)
            else:
                await session.socket.send_str(
                    event if isinstance(event, str) else json.dumps(event | {"event_id": "e"})
                )
            error = (await session.until("error"))["error"]
            assert (error["code"], error["param"]) == (code, param)
            assert error["event_id"] == ("e" if isinstance(event, dict) else None)
        worker.cues["token 2"] = hold = asyncio.Event()
        await session.send("response.create")
        await session.send("response.create")
        assert (await session.until("error"))["error"]["code"] == "conversation_already_has_active_response"
        hold.set()
        assert said(await session.response()) == ANSWER
    assert worker.prompts == ["<|start|>user\nWhy?<|end|>\n<|start|>assistant\n"]


async def test_a_client_that_leaves_ends_its_answer_and_is_charged_for_it():
    worker = Talker(ANSWER)
    worker.cues["token 9"] = asyncio.Event()
    async with talking_gateway(worker) as gateway:
        async with connect(gateway) as session:
            await session.play(tone("cat"), silence(0.6))
            await session.until("response.output_audio.delta")
        await until(lambda: not worker.open["generate"])
        await gateway.shows("/metrics", "realtime_sessions 0")
        assert await metric(gateway, "requests_total", route="realtime_response", status="499") == 1
        assert await metric(gateway, "caller_tokens_total", kind="completion") > 0
        assert await metric(gateway, "memory_held_bytes") == 0


@pytest.mark.parametrize(("limit", "reason"), [("session_seconds", "its limit of 1"), ("session_idle_seconds", "idle")])
async def test_a_session_ends_at_its_limits_although_its_microphone_is_open(limit, reason):
    async with calling(Talker(ANSWER), limits=Limits(**{limit: 1})) as session:
        closing = asyncio.ensure_future(session.closing())
        while not closing.done():
            with contextlib.suppress(aiohttp.ClientError):
                await session.play(silence(0.02))
            await asyncio.sleep(0.02)
        assert closing.result()[0] == 1000
        assert reason in closing.result()[1]
        assert session.events[-1]["error"]["code"] == "session_expired"


async def test_a_stopping_gateway_lets_the_turn_finish_and_closes_with_a_reason(monkeypatch):
    monkeypatch.setattr(app, "DRAIN_SECONDS", 0)
    async with calling(Talker(ANSWER)) as speaking, connect(speaking.gateway) as idle:
        await speaking.play(tone("cat"))
        await speaking.until("input_audio_buffer.speech_started")
        draining = asyncio.ensure_future(speaking.gateway.service.drain())
        assert await idle.closing() == (1012, "The gateway is stopping. Connect again.")
        assert await refusal(speaking.gateway) == 503
        assert not draining.done()
        await speaking.play(silence(0.6))
        assert said(await speaking.response()) == ANSWER
        assert (await speaking.closing())[0] == 1012
        await draining


async def test_a_flood_of_sound_is_held_back_and_holds_little_while_another_session_is_answered(monkeypatch):
    monkeypatch.setattr(connection, "BURST_SECONDS", 1)
    async with calling(Talker(ANSWER), limits=Limits(audio_seconds=2)) as other, connect(other.gateway) as flooding:
        flood = asyncio.ensure_future(flooding.play(silence(2000), piece=96_000))
        assert said(await other.ask("Why?")) == ANSWER
        assert not flood.done()
        assert await metric(other.gateway, "memory_held_bytes") < 3 << 20
        flood.cancel()
        flooding.socket.get_extra_info("socket").shutdown(socket.SHUT_RDWR)

        await other.update(audio={"input": {"turn_detection": None}})
        await other.play(silence(2.1), piece=48_000)
        assert (await other.until("error"))["error"]["code"] == "input_audio_buffer_too_long"


async def test_a_client_that_never_reads_gets_no_more_work_and_loses_its_connection(monkeypatch):
    monkeypatch.setattr(websocket_connections, "CHECK_SECONDS", 0.05)
    worker = Talker("The cat sat on the mat, and it slept there for the whole of the afternoon. " * 200)
    async with calling(worker) as other, connect(other.gateway) as deaf:
        for kind in websocket_connections.WebSocketConnection.__subclasses__():
            monkeypatch.setattr(kind, "stall_seconds", 1)
        await deaf.write("Why?")
        await deaf.send("response.create")
        await other.gateway.shows("/metrics", "realtime_sessions 1")
        assert len(worker.spoken) < 60
        assert said(await other.ask("Why?", max_output_tokens=3))


async def test_unfinished_messages_are_bounded_together(monkeypatch):
    monkeypatch.setattr(websocket_connections, "MAX_UNFINISHED_BYTES", 1 << 20)
    async with calling(Talker(ANSWER)) as other, connect(other.gateway) as stalling:
        header = b"\x81\xff" + (8 << 20).to_bytes(8) + bytes(4)
        stalling.socket._writer.transport.write(header + bytes(2 << 20))
        await other.gateway.shows("/metrics", "realtime_sessions 1")
        assert said(await other.ask("Why?")) == ANSWER


async def test_an_alias_leads_to_a_session_in_another_resource_whose_usage_is_charged_here():
    near, far = Talker("No."), Talker(ANSWER)
    async with talking_gateway(far) as stable:
        aliases = {
            "far": [AliasTarget(model=MODEL, deployment="stable", url=stable.url)],
            "near": [AliasTarget(model=MODEL)],
        }
        async with talking_gateway(near, aliases=aliases) as front:
            for alias, answer in (("far", ANSWER), ("near", "No.")):
                async with connect(front, f"model={alias}") as session:
                    assert (await session.update(type="realtime", model=alias))["model"] == alias
                    await session.play(tone("cat"), silence(0.6))
                    response = await session.response()
                    assert said(response) == answer
                model = f"stable/{MODEL}" if alias == "far" else MODEL
                charged = await metric(front, "caller_tokens_total", model=model, kind="completion")
                assert charged == response["usage"]["output_tokens"]

            far.cues["token 9"] = asyncio.Event()
            async with connect(front, "model=far") as session:
                await session.play(tone("cat"), silence(0.6))
                await session.until("response.output_audio.delta")
            await front.shows("/metrics", 'model="stable/org/chat",route="realtime_response",status="499"} 1')
            await stable.shows("/metrics", "realtime_sessions 0")


async def test_unknown_settings_are_not_kept_and_a_responses_own_input_is_charged():
    worker = Talker(ANSWER)
    worker.cues["image prepared"] = asyncio.Event()
    async with calling(worker) as session:
        for junk in ("pcm16", {}):
            await session.update(audio={"input": {"output": junk}})
        image = {"type": "input_image", "image_url": "data:;base64," + "AAAA" * 1_000_000}
        await session.send("response.create", response={"input": [{"role": "user", "content": [image]}]})
        await until(lambda: worker.open["encode"])
        assert await metric(session.gateway, "memory_held_bytes") > 3_000_000


async def test_a_client_that_stops_sending_in_the_middle_of_a_turn_is_idle():
    async with calling(Talker(ANSWER), limits=Limits(session_idle_seconds=1)) as session:
        await session.play(tone("cat"))
        assert "idle" in (await session.closing())[1]


async def test_transcripts_that_no_response_follows_count_as_requests(tmp_path):
    (tmp_path / "team").write_text(KEY)
    callers = [CallerSettings(name="team", requests_per_minute=2)]
    async with (
        talking_gateway(Talker(ANSWER), api_key_folder=str(tmp_path), callers=callers) as gateway,
        connect(gateway, headers={"x-api-key": KEY}) as session,
    ):
        await session.update(audio={"input": {"transcription": {}}})
        sound = {"type": "input_audio", "audio": base64.b64encode(tone("cat")).decode()}
        await session.write("", content=[sound] * 33)
        assert "limit of 32" in (await session.until("error"))["error"]["message"]
        await session.write("", content=[sound] * 6)
        failed = await session.until("conversation.item.input_audio_transcription.failed")
        assert (failed["content_index"], failed["error"]["code"]) == (5, "rate_limit_exceeded")


@pytest.mark.parametrize("is_far", [False, True])
async def test_each_turn_counts_for_a_caller_who_has_only_an_alias_of_a_transcriber(tmp_path, is_far):
    (tmp_path / "team").write_text(KEY)
    callers = [CallerSettings(name="team", models=["ears"], requests_per_minute=2)]
    async with talking_gateway(Talker(ANSWER)) as stable:
        target = AliasTarget(model="speech", **({"deployment": "stable", "url": stable.url} if is_far else {}))
        fields = {"aliases": {"ears": [target]}, "api_key_folder": str(tmp_path), "callers": callers}
        async with (
            talking_gateway(Talker(ANSWER), **fields) as front,
            connect(front, "model=ears", headers={"x-api-key": KEY}) as session,
        ):
            await session.play(tone("cat"), silence(0.6))
            assert (await session.until("conversation.item.input_audio_transcription.completed"))["transcript"] == "cat"
            await session.play(tone("mat"), silence(0.6))
            refused = await session.until("error" if is_far else "conversation.item.input_audio_transcription.failed")
            assert refused["error"]["code"] == "rate_limit_exceeded"
