from contextlib import asynccontextmanager

import pytest

from cueline.simulator.contract import TransportContract
from cueline.simulator.fakes import wait_until


class TestLiveKit(TransportContract):
    delay_ms = 600

    @pytest.fixture(autouse=True)
    def _set_server(self, server):
        self.server = server

    @asynccontextmanager
    async def connect(self):
        async with self.server.create_room() as room:
            caller = await room.add_participant()
            transport = await room.open_transport()
            await wait_until(caller.heard)
            yield transport, caller
