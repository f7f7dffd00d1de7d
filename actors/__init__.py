"""The five actors, their policies, and the protocols that they depend on."""

from cueline.actors.replies.speculator import Speculator
from cueline.actors.speech.output import AudioOutput
from cueline.actors.speech.queue import SpeechQueue
from cueline.actors.tools.executor import ToolExecutor
from cueline.actors.turns.detector import TurnDetector

ACTOR_CLASSES = (TurnDetector, AudioOutput, ToolExecutor, SpeechQueue, Speculator)
"""The actors advance in this order: first those that report facts, last the one that decides on them.

Each is constructed from the dispatcher, the dependencies and an agent configuration. It takes all other
state from `ActorsStarted`.
"""
