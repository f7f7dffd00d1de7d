"""Behaviour outside the transport contract: caller selection, tracks, disconnects, captions and state."""

import asyncio

import pytest

from cueline import KeyPressed, Speech, TextTyped, events
from cueline.simulator.fakes import wait_until
from tests.adapters.livekit.participants import InputRecorder, api, measure_tone_ms, rtc, use_new_room
from tests.support.audio_files import generate_tone
from tests.support.real_time import use_real_time

from cueline.adapters.livekit import LiveKitTransport, NoCallerError  # isort: skip


@use_new_room
async def test_enter_waits_for_a_subscriber_and_the_first_audio_is_delivered(room):
    open_task = asyncio.create_task(room.open_transport())
    await asyncio.sleep(0.5)
    caller = await room.add_participant(auto_subscribe=False)
    publications = await wait_until(
        lambda: [
            publication
            for participant in caller.room.remote_participants.values()
            for publication in participant.track_publications.values()
        ]
    )
    await asyncio.sleep(0.3)
    assert not open_task.done()
    publications[0].set_subscribed(True)
    transport = await open_task
    transport.play(Speech(generate_tone(500, 500) + generate_tone(900, 300), 16_000))
    await wait_until(lambda: measure_tone_ms(caller.heard(), 900) > 100)
    assert measure_tone_ms(caller.heard(), 500) >= 300


@use_new_room
async def test_audio_is_resampled_and_the_output_buffer_is_bounded(room):
    caller = await room.add_participant()
    transport = await room.open_transport()
    await wait_until(caller.heard)
    frequency_by_sample_rate = {8000: 500, 22_050: 900, 44_100: 1300, 48_000: 1700}
    for sample_rate, frequency_hz in frequency_by_sample_rate.items():
        transport.play(Speech(generate_tone(frequency_hz, 300, sample_rate), sample_rate))
    assert transport.unplayed_ms() == pytest.approx(1200, abs=25)
    await wait_until(lambda: transport.unplayed_ms() == 0 and measure_tone_ms(caller.heard(), 1700) > 200)
    assert all(
        200 <= measure_tone_ms(caller.heard(), frequency_hz) <= 400
        for frequency_hz in frequency_by_sample_rate.values()
    )

    transport.play(Speech(generate_tone(500, 60_000), 16_000))
    assert transport.unplayed_ms() == pytest.approx(10_000, abs=25)
    transport.clear()
    assert transport.unplayed_ms() == 0


@use_new_room
async def test_clear_discards_audio_during_capture_frame(room):
    caller = await room.add_participant()
    transport = await room.open_transport()
    await wait_until(caller.heard)
    for _ in range(5):
        transport.play(Speech(generate_tone(500, 400), 16_000))
        await asyncio.sleep(0)
        transport.clear()
        await asyncio.sleep(0.2)
    transport.play(Speech(generate_tone(900, 300), 16_000))
    await wait_until(lambda: measure_tone_ms(caller.heard(), 900) > 200)
    assert measure_tone_ms(caller.heard(), 500) < 160


@use_new_room
async def test_microphone_track_can_be_published_late_muted_and_replaced(room):
    caller = await room.add_participant(has_microphone=False)
    recorder = InputRecorder(await room.open_transport(await room.connect_agent(auto_subscribe=False)))
    await recorder.wait_for_silence()
    await caller.publish_track()
    await recorder.send_tone_until_received(caller, 500)

    caller.track.mute()
    await recorder.wait_for_silence()
    caller.track.unmute()
    await recorder.send_tone_until_received(caller, 900)

    await caller.room.local_participant.unpublish_track(caller.track.sid)
    await recorder.wait_for_silence()
    await caller.publish_track()
    await recorder.send_tone_until_received(caller, 1300)

    await caller.publish_track(rtc.TrackSource.SOURCE_SCREENSHARE_AUDIO)
    await caller.send(generate_tone(1700, 800))
    await asyncio.sleep(0.8)
    assert measure_tone_ms(recorder.pcm, 1700) == 0


@use_new_room
async def test_input_and_disconnect_of_other_participants_are_ignored(room):
    other_participant = await room.add_participant("other")
    caller = await room.add_participant("ada")
    recorder = InputRecorder(await room.open_transport(caller="ada"))
    await other_participant.send(generate_tone(900, 900))
    await other_participant.send_text("Cancel everything.")
    await other_participant.room.local_participant.publish_dtmf(code=9, digit="9")
    await recorder.send_tone_until_received(caller, 500)
    await other_participant.hang_up()
    await caller.send_text("Hello.")
    await wait_until(lambda: recorder.typed_inputs)
    await caller.room.local_participant.publish_dtmf(code=11, digit="#")
    await caller.room.local_participant.publish_dtmf(code=16, digit="")  # a hook flash, which is not a digit
    await caller.room.local_participant.publish_dtmf(code=10, digit="")
    await wait_until(lambda: len(recorder.typed_inputs) >= 3)
    assert recorder.typed_inputs == [TextTyped("Hello."), KeyPressed("#"), KeyPressed("*")]
    assert measure_tone_ms(recorder.pcm, 900) == 0
    assert not recorder.listen_task.done()


@use_new_room
async def test_agents_and_avatars_are_not_selected_as_the_caller(room):
    await room.add_participant("other-agent", "agent", has_microphone=False)
    await room.add_participant("avatar", has_microphone=False, attributes={"lk.publish_on_behalf": "agent"})
    agent_room = await room.connect_agent()
    with pytest.raises(NoCallerError, match=r"no caller joined within 0\.3 s"):
        await room.open_transport(agent_room, wait_seconds=0.3)
    await room.add_participant("phone", "sip")
    assert (await room.open_transport(agent_room)).caller == "phone"


@use_new_room
async def test_chat_message_over_max_text_chars_is_rejected_with_a_reply(room):
    caller = await room.add_participant()
    recorder = InputRecorder(await room.open_transport())
    await caller.send_text("a" * 2001)
    await wait_until(lambda: caller.chat_messages)
    await caller.send_text("é" * 2000)
    assert await wait_until(lambda: recorder.typed_inputs) == [TextTyped("é" * 2000)]
    assert [message.text for message in caller.chat_messages] == [
        "That message was not read. The limit is 2000 characters."
    ]


@use_new_room
async def test_agent_state_and_both_transcripts_are_published(room):
    caller = await room.add_participant()
    transport = await room.open_transport()
    recorder = InputRecorder(transport)
    await recorder.send_tone_until_received(caller, 500)
    await wait_until(lambda: caller.agent_states == ["listening"])
    for state, expected_state in (("working", "thinking"), ("speaking", "speaking"), ("idle", "listening")):
        transport.show(events.StateChanged(state))
        await wait_until(lambda expected_state=expected_state: caller.agent_states[-1] == expected_state)

    await caller.send_text("Typed words.")
    await wait_until(lambda: recorder.typed_inputs)
    transport.show(events.CallerWords(1, "Typed words.", "ended", 0))
    transport.show(events.TurnCommitted(1, "Typed words."))
    transport.show(object())  # an unknown event type
    transport.show(events.SpeechEnded("dropped", "reply", "", "cut"))
    for index, event in enumerate(
        (
            events.CallerWords(2, "When are", "speaking", 0),
            events.TurnCommitted(2, "When are you open?"),
            events.SpeechProgressed("reply", "From nine to five."),
            events.SpeechEnded("reply", "reply", "From nine", "cut"),
        )
    ):
        transport.show(event)
        await wait_until(lambda index=index: len(caller.captions) > index)

    (agent_track_sid,) = caller.room.remote_participants["agent"].track_publications
    assert [
        (sender_identity, text, attributes["lk.transcription_final"], attributes["lk.transcribed_track_id"])
        for sender_identity, text, attributes in caller.captions
    ] == [
        ("caller", "When are", "false", caller.track.sid),
        ("caller", "When are you open?", "true", caller.track.sid),
        ("agent", "From nine to five.", "false", agent_track_sid),
        ("agent", "From nine", "true", agent_track_sid),
    ]
    segment_ids = [caption.attributes["lk.segment_id"] for caption in caller.captions]
    assert segment_ids[0] == segment_ids[1] != segment_ids[2] == segment_ids[3]
    await wait_until(
        lambda: (
            [segment.text for segment in caller.legacy_captions if segment.final]
            == caller.get_final_captions()
        )
    )
    transport.show(events.Closed("application"))
    await wait_until(lambda: caller.agent_states[-1] == "idle")


@use_new_room
async def test_exit_sends_the_last_caption_and_leaves_the_room_reusable(room):
    caller = await room.add_participant()
    agent_room = await room.connect_agent()
    for text in ("Goodbye.", "Goodbye again."):
        async with LiveKitTransport(agent_room) as transport:
            transport.show(events.SpeechEnded("say-1", "say", text, "finished"))
        await wait_until(lambda: not caller.room.remote_participants["agent"].track_publications)
    assert caller.get_final_captions() == ["Goodbye.", "Goodbye again."]
    assert agent_room.isconnected()


@use_new_room
async def test_disconnected_caller_can_rejoin_within_rejoin_seconds(room):
    first_connection = await room.add_participant()
    transport = await room.open_transport(rejoin_seconds=2)
    recorder = InputRecorder(transport)
    await first_connection.room.disconnect(reason=rtc.DisconnectReason.SIGNAL_CLOSE)
    second_connection = await room.add_participant()
    await recorder.send_tone_until_received(second_connection, 500)
    await wait_until(lambda: "voice" in second_connection.pcm_by_track_name)
    transport.play(Speech(generate_tone(900, 2000), 16_000))
    await wait_until(lambda: measure_tone_ms(second_connection.heard(), 900) > 1500)
    assert not recorder.listen_task.done()

    await second_connection.room.disconnect(reason=rtc.DisconnectReason.SIGNAL_CLOSE)
    await asyncio.wait_for(recorder.listen_task, 10)


@use_new_room
async def test_audio_and_state_resume_after_the_agent_reconnects(room):
    caller = await room.add_participant()
    agent_room = await room.connect_agent(auto_subscribe=False)
    transport = await room.open_transport(agent_room)
    reconnected = asyncio.Event()
    recorder = InputRecorder(transport)
    await recorder.send_tone_until_received(caller, 500)
    agent_room.on("reconnected", reconnected.set)
    caller.agent_states.clear()
    await agent_room.simulate_scenario(rtc.SimulateScenarioKind.SIMULATE_FULL_RECONNECT)
    await asyncio.wait_for(reconnected.wait(), 20)
    await recorder.send_tone_until_received(caller, 900)
    transport.play(Speech(generate_tone(1300, 5000), 16_000))
    await wait_until(
        lambda: measure_tone_ms(caller.heard(), 1300) > 200 and "listening" in caller.agent_states
    )


@pytest.mark.parametrize("cause", ["the room is deleted", "the caller is removed", "the agent disconnects"])
@use_real_time
async def test_permanent_disconnect_ends_the_call_without_the_rejoin_timeout(server, cause):
    async with server.create_room() as room, server.create_api_client() as api_client:
        await room.add_participant()
        agent_room = await room.connect_agent()
        recorder = InputRecorder(await room.open_transport(agent_room, rejoin_seconds=60))
        await wait_until(lambda: recorder.pcm)
        if cause == "the room is deleted":
            await api_client.room.delete_room(api.DeleteRoomRequest(room=room.name))
        elif cause == "the caller is removed":
            await api_client.room.remove_participant(
                api.RoomParticipantIdentity(room=room.name, identity="caller")
            )
        else:
            await agent_room.disconnect()
        assert await asyncio.wait_for(recorder.listen_task, 5) is None
