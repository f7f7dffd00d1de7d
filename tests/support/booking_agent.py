"""The clinic example, which also appends its events to the file at $BOOKING_EVENTS for the test to read."""

import asyncio
import dataclasses
import json
import os
from pathlib import Path

from cueline import events
from cueline.examples import clinic

_recording_tasks = set()


def _append_record(record_type, text):
    with Path(os.environ["BOOKING_EVENTS"]).open("a") as file:
        print(json.dumps([record_type, text]), file=file)


async def _record_events(session):
    async for event in session.events():
        match event:
            case events.SpeechProgressed(text=text):
                _append_record("playing", text)
            case events.SpeechEnded(heard=text):
                _append_record("played", text)
            case events.ErrorOccurred(source, message):
                _append_record("error", f"{source}: {message}")


async def _start_recording(session):
    _recording_tasks.add(asyncio.create_task(_record_events(session)))


async def agent():
    return dataclasses.replace(await clinic.agent(), on_enter=_start_recording)
