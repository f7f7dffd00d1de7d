import json
import sys

import pytest
from mcp import Client

from tests.mcp import clinic_server


class ClinicServer:
    """Starts the clinic server, and reads its log of the bookings that it executed."""

    def __init__(self, path):
        self.path = path
        self.command = [sys.executable, clinic_server.__file__, path]
        path.touch()

    def get_logged_values(self, name):
        return [json.loads(line)[name] for line in self.path.read_text().splitlines()]

    def create_client(self):
        return Client(clinic_server.create_server(self.path))


@pytest.fixture
def clinic(tmp_path):
    return ClinicServer(tmp_path / "bookings.jsonl")
