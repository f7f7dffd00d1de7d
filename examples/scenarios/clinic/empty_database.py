"""The receptionist with a new database for each call, so that a scenario can be run again."""

from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import uuid4

from cueline import Agent
from cueline.examples.clinic import Clinic

database_directory = TemporaryDirectory()


async def agent() -> Agent:
    """Create the agent for one call, on an empty database."""
    return Clinic(Path(database_directory.name, f"{uuid4()}.db")).receptionist()
