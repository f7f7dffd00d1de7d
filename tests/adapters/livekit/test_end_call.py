"""Transfers, hang-ups and call IDs on the LiveKit transport."""

import asyncio
import os
import socket
from dataclasses import replace

import pytest

from cueline import ToolError
from cueline.simulator.fakes import wait_until
from tests.adapters.livekit.participants import InputRecorder, api, use_new_room
from tests.support.real_time import use_real_time

requires_fake_server = pytest.mark.skipif(
    "CUELINE_TEST_LIVEKIT_URL" in os.environ, reason="a real server would dial"
)


@pytest.fixture
def set_credentials(monkeypatch):
    monkeypatch.setattr("cueline.adapters.livekit._IN_FLIGHT_AUDIO_SECONDS", 0)

    def export_credentials(server):
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)

    return export_credentials


@requires_fake_server
@pytest.mark.parametrize("target", ["+1 (415) 555-0100", "sip:old-server@test"])
@use_real_time
async def test_transfer_succeeds_when_the_caller_disconnects_before_the_response(
    server, set_credentials, target
):
    set_credentials(server)
    async with server.create_room() as room:
        await room.add_participant("phone", "sip")
        transport = await room.open_transport()
        recorder = InputRecorder(transport)
        transfer_task = asyncio.create_task(transport.transfer(target))
        await recorder.listen_task
        assert not transfer_task.done()
        assert await transfer_task is None


@requires_fake_server
@use_real_time
async def test_transfer_raises_tool_error_only_for_a_definite_failure(server, set_credentials):
    async with server.create_room() as room:
        await room.add_participant("phone", "sip")
        transport = await room.open_transport()
        recorder = InputRecorder(transport)

        async def assert_transfer_raises(target, expected_type, expected_pattern):
            with pytest.raises(expected_type, match=expected_pattern):
                await transport.transfer(target)

        await assert_transfer_raises("+14155550100", ToolError, "not set up")
        set_credentials(replace(server, api_secret="a wrong secret, long enough to sign with"))
        await assert_transfer_raises("+14155550100", ToolError, "refused")
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        set_credentials(replace(server, url=f"ws://127.0.0.1:{port}"))
        await assert_transfer_raises("+14155550100", ToolError, "could not be reached")
        set_credentials(server)
        await assert_transfer_raises("the front desk", ToolError, "country code")
        await assert_transfer_raises("sip:nobody@test", ToolError, "refused")
        await assert_transfer_raises("sip:busy@test", ToolError, "did not take the call")
        await assert_transfer_raises("sip:declines@test", ToolError, "did not take the call")
        await assert_transfer_raises("sip:away@test", ToolError, "nobody answered")
        await assert_transfer_raises("sip:slow@test", api.TwirpError, "deadline_exceeded")
        await assert_transfer_raises("sip:gateway@test", api.TwirpError, "504|deadline_exceeded")
        await assert_transfer_raises("sip:no-response@test", RuntimeError, "did not confirm the transfer")
        await assert_transfer_raises("sip:ringing@test", RuntimeError, "did not confirm the transfer")
        await assert_transfer_raises("sip:transferring@test", ToolError, "refused")
        await assert_transfer_raises("sip:broken@test", api.TwirpError, "internal")
        await assert_transfer_raises("sip:ongoing@test", RuntimeError, "did not confirm the transfer")
        assert not recorder.listen_task.done()
        await assert_transfer_raises("sip:left@test", RuntimeError, "left during")
        await assert_transfer_raises("+14155550100", ToolError, "not on the line")


@requires_fake_server
@use_real_time
async def test_state_rejection_is_unknown_if_the_client_may_have_retried(server):
    async with server.create_room() as room, server.create_api_client() as api_client:
        await room.add_participant("phone", "sip")
        transport = await room.open_transport(api=api_client)
        with pytest.raises(api.TwirpError, match="failed_precondition"):
            await transport.transfer("sip:transferring@test")


@use_real_time
async def test_hang_up_removes_only_the_caller(server):
    async with server.create_room() as room, server.create_api_client() as api_client:
        caller = await room.add_participant("ada")
        other_participant = await room.add_participant("other", has_microphone=False)
        transport = await room.open_transport(caller="ada", api=api_client)
        recorder = InputRecorder(transport)
        with pytest.raises(ToolError, match="only a phone call"):
            await transport.transfer("+14155550100")
        await asyncio.gather(transport.hang_up(), transport.hang_up())
        await recorder.listen_task
        await wait_until(lambda: not caller.room.isconnected())
        assert other_participant.room.isconnected()


@use_real_time
async def test_late_hang_up_does_not_remove_a_new_participant_with_the_same_identity(server, set_credentials):
    set_credentials(server)
    async with server.create_room() as room:
        first_connection = await room.add_participant()
        agent_room = await room.connect_agent()
        transport = await room.open_transport(agent_room)
        await first_connection.hang_up()
        await transport.wait_for_hang_up()
        second_connection = await room.add_participant(has_microphone=False)
        await wait_until(lambda: agent_room.remote_participants)
        await transport.hang_up()
        await asyncio.sleep(0.1)
        assert second_connection.room.isconnected()


@use_new_room
async def test_hang_up_without_credentials_names_the_missing_variables(room):
    await room.add_participant()
    transport = await room.open_transport()
    with pytest.raises(RuntimeError, match="still in the room: set LIVEKIT_URL"):
        await transport.hang_up()
    await transport.wait_for_hang_up()


@use_new_room
async def test_call_id_is_stable_across_agents_and_unique_per_connection(room):
    async def get_call_id_from_new_agent(caller):
        agent_room = await room.connect_agent()
        transport = await room.open_transport(agent_room, caller=caller)
        await agent_room.disconnect()
        return transport.call_id

    await room.add_participant("phone", "sip", attributes={"sip.callID": "SCL_1"})
    assert await get_call_id_from_new_agent("phone") == "SCL_1"
    web_caller = await room.add_participant("web", attributes={"sip.callID": "SCL_1"})
    first_id = await get_call_id_from_new_agent("web")
    assert first_id == await get_call_id_from_new_agent("web") != "SCL_1"
    await web_caller.hang_up()
    await room.add_participant("web")
    assert await get_call_id_from_new_agent("web") != first_id
