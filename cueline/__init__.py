"""A runtime for real-time voice agents."""

from loguru import logger

from cueline import events
from cueline.actors.protocols import LLM, STT, TTS, VAD, STTStream, Transport, TurnModel, VADStream
from cueline.agent import Agent
from cueline.journal import Journal, JournalError, SQLiteJournal
from cueline.messages.audio import Speech, Transcript, Word
from cueline.messages.chat import ChatMessage, Request, ToolCall
from cueline.messages.language import ENGLISH, FRENCH, GERMAN, SPANISH, Language
from cueline.messages.settings import Settings
from cueline.messages.turns import KeyPressed, TextTyped
from cueline.session import Session, ToolContext
from cueline.tool_effects import Handoff, HangUp, Transfer
from cueline.tools import tool
from cueline.tools.definition import NoAnswerError, Tool, ToolError, Verbatim
from cueline.tools.handles import SpeechHandle
from cueline.trace import Trace

__all__ = [
    "ENGLISH",
    "FRENCH",
    "GERMAN",
    "LLM",
    "SPANISH",
    "STT",
    "TTS",
    "VAD",
    "Agent",
    "ChatMessage",
    "Handoff",
    "HangUp",
    "Journal",
    "JournalError",
    "KeyPressed",
    "Language",
    "NoAnswerError",
    "Request",
    "SQLiteJournal",
    "STTStream",
    "Session",
    "Settings",
    "Speech",
    "SpeechHandle",
    "TextTyped",
    "Tool",
    "ToolCall",
    "ToolContext",
    "ToolError",
    "Trace",
    "Transcript",
    "Transfer",
    "Transport",
    "TurnModel",
    "VADStream",
    "Verbatim",
    "Word",
    "events",
    "tool",
]

logger.disable("cueline")
