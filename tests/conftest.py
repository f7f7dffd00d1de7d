import pytest
from loguru import logger


@pytest.fixture
def log():
    """A list of the messages that Cueline logs during the test."""
    messages = []
    logger.enable("cueline")
    sink_id = logger.add(messages.append, diagnose=True)
    yield messages
    logger.remove(sink_id)
    logger.disable("cueline")
