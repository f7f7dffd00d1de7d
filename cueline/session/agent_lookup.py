"""Searches the agents that a session's declared handoffs lead to."""

from collections.abc import Iterable, Iterator, Sequence

from loguru import logger

from cueline.agent import Agent
from cueline.messages.agent import AgentChanged
from cueline.messages.chat import ChatMessage
from cueline.messages.journal import JournalEntry
from cueline.redaction import SecretStore


def find_resumed_agent(entries: Iterable[JournalEntry], root_agents: Sequence[Agent], call_id: str) -> Agent:
    """Return the target of the last handoff in `entries`, or else the first of `root_agents`."""
    names = [entry.name for entry in entries if isinstance(entry, AgentChanged)]
    if not names:
        return root_agents[0]
    for agent in _iter_reachable_agents(root_agents):
        if agent.name and agent.name == names[-1]:
            return agent
    logger.warning("Call {} was with the agent {!r}, which is not in `agents`", call_id, names[-1])
    return root_agents[0]


def redact_history(
    history: Sequence[ChatMessage], initial_agent: Agent, other_agents: Sequence[Agent], secrets: SecretStore
) -> Sequence[ChatMessage]:
    """Return `history` with tokens for the arguments and results of any reachable agent's sensitive tools."""
    tools = dict(initial_agent.tool_infos)
    if any(message.calls for message in history):
        for agent in _iter_reachable_agents((initial_agent, *other_agents)):
            tools.update((name, tool) for name, tool in agent.tool_infos.items() if tool.sensitive)
    return secrets.tokenize_history(history, tools)


def _iter_reachable_agents(root_agents: Iterable[Agent]) -> Iterator[Agent]:
    for root_agent in root_agents:
        yield from root_agent.iter_reachable_agents()
