import asyncio

import pytest

from tests.support.booking_call import set_up_booking_call
from tests.support.call_server import (
    start_serve_command,
)
from tests.support.socket_clients import TWILIO_AUTH_TOKEN, FakeTwilioStream


@pytest.mark.models
@pytest.mark.alone
@pytest.mark.timeout(600)
def test_booking_call_over_twilio(tmp_path):
    async def run_caller(address, clips):
        stream = await FakeTwilioStream.connect(address)
        for clip in clips:
            await stream.stream_audio(clip)
        await stream.hang_up()
        await stream.wait_closed()
        return stream.heard()

    with set_up_booking_call(tmp_path) as booking:
        environment = {**booking.environment, "TWILIO_AUTH_TOKEN": TWILIO_AUTH_TOKEN}
        with start_serve_command(*booking.arguments, env=environment) as server:
            played_pcm = asyncio.run(run_caller(server.address, booking.generate_caller_clips()))
    booking.assert_completed(played_pcm)
