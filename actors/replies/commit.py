"""When a draft's tool calls are due for commit, and the messages that describe a commit."""

from cueline.actors.replies.conversation import Conversation
from cueline.actors.replies.draft import Draft, DraftState
from cueline.messages.replies import CommitQuery, ReplyCommitted
from cueline.messages.session import Gates


def are_reads_due(draft: Draft, gates: Gates, *, is_turn_committed: bool) -> bool:
    """Return whether to commit a draft that has only speculative reads.

    Once the turn is committed, the reads must be too: an interruption would otherwise lose them.
    """
    needs_to_speak = draft.state is DraftState.READS_NEED_COMMIT and gates.allows_replies
    return (needs_to_speak or is_turn_committed) and gates.allows_speech


def are_writes_due(gates: Gates) -> bool:
    """Return whether to commit a draft that has writes. After lost input, the ToolExecutor refuses them."""
    is_input_lost = gates.allows_speech and gates.input_status == "lost"
    return gates.allows_writes or is_input_lost


def build_commit_query(
    draft: Draft, conversation: Conversation, evicted_tool_call_ids: tuple[str, ...]
) -> CommitQuery:
    """Return the query that asks the ToolExecutor whether `draft` is still valid."""
    return CommitQuery(
        draft_id=draft.id,
        epoch=draft.epoch,
        ledger_version=draft.ledger_version,
        turn_id=conversation.turn_id,
        has_text=draft.has_text,
        starts_playout=draft.has_text and not draft.is_playing,
        tool_calls=draft.tool_calls,
        config_number=draft.config_number,
        user_transcript=conversation.turn_text if draft.tool_calls else "",
        evicted_tool_call_ids=evicted_tool_call_ids if draft.tool_calls else (),
        allows_tool_calls=draft.allows_tool_calls,
    )


def build_commit_entry(draft: Draft) -> ReplyCommitted:
    """Return the journal entry that adds `draft` to the history."""
    return ReplyCommitted(
        draft_id=draft.id,
        has_text=draft.has_text,
        reported_tool_call_ids=tuple(
            next(iter(batch.records)) for batch in draft.reported_batches if batch.records
        ),
        verbatim_tool_call_ids=draft.verbatim_tool_call_ids,
        read_steps=tuple(tuple(batch.records.values()) for batch in draft.read_batches),
    )
