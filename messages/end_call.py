"""Messages about hanging up and transferring the caller."""

from typing import Literal

from cueline.messages.base import Message

TRANSFER_TOOL_NAME = "cueline.transfer"
"""The tool name of a transfer's ledger entry. No application's tool name may contain a dot."""

EndCallState = Literal[
    "pending",
    "goodbye_queued",
    "storing_intent",
    "executing",
    "completed",
    "failed",
    "unknown",
    "cancelled",
    "merged",
    "rejected",
]
"""`actors/tools/end_call.py` describes the states and holds their transition table."""


class EndCallEffect(Message, frozen=True):
    """The part of a tool result that requests a hang-up or, with a `transfer_target`, a transfer."""

    transfer_target: str | None = None
    goodbye: str | None = None
    """If None, the model writes the goodbye."""


class EndCallRequested(Message, frozen=True):
    """A request to hang up or transfer, from the application, a tool result or the idle timeout."""

    request_id: str
    reason: Literal["application", "idle", "transferred"]
    transfer_target: str | None = None
    goodbye: str = ""
    interruptible: bool = True
    """If false, the goodbye plays immediately, without waiting for the user, replies or tool results."""
    is_from_application: bool = False
    """If true, a transfer proceeds even if its intent is not stored, so a resumed session never starts it."""


class EndCallStateChanged(Message, frozen=True):
    """The ToolExecutor has moved `request` to `state`. The transport is called on `executing`."""

    request: EndCallRequested
    state: EndCallState
    deadline_ms: int | None = None
    """When `storing_intent` or `executing` times out. A tool's transfer waits for the journal's answer."""
    merged_into: str | None = None
    """For `merged`, the id of the earlier request whose result this one shares."""


class EndCallAttemptEnded(Message, frozen=True):
    """The transport's `hang_up` or `transfer` has returned or raised. `refused` means a `ToolError`."""

    request_id: str
    status: Literal["succeeded", "refused", "timed_out", "error"]
    error_message: str = ""
