"""The tool results that have an effect on the session: a handoff, a hang-up or a transfer."""

from dataclasses import dataclass

from cueline.agent import Agent


@dataclass(frozen=True)
class Handoff:
    """Return this from a tool to hand the call to `agent`, which reports `result`.

    Without a result, the tool may return just the agent.
    """

    agent: Agent
    result: object = None

    def __post_init__(self) -> None:
        if not isinstance(self.agent, Agent):
            raise TypeError(f"Handoff takes a Cueline Agent, not {self.agent!r}")


@dataclass(frozen=True)
class HangUp:
    """Return this from a tool to end the call once `result` is reported and `goodbye` has been played.

    If `goodbye` is None, the model writes it. If it is empty, there is none.
    """

    goodbye: str | None = None
    result: object = None


@dataclass(frozen=True)
class Transfer:
    """Like `HangUp`, but transfers the caller to `to`, a phone number or a SIP URI."""

    to: str
    goodbye: str | None = None
    result: object = None

    def __post_init__(self) -> None:
        if not (isinstance(self.to, str) and self.to.strip()):
            raise ValueError(f"a transfer needs a phone number or a SIP URI, not {self.to!r}")


def convert_handoff_tuple(result: object) -> object:
    """Convert LiveKit's `(agent, result)` tuple to a `Handoff`. Return any other `result` unchanged."""
    if isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], Agent):
        return Handoff(*result)
    return result
