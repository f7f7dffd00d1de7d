"""The state machine of a draft."""

import pytest

from cueline.actors.replies.draft import Draft, DraftEvent, DraftState


def create_draft(*events):
    draft = Draft(
        id="reply-1",
        epoch=0,
        ledger_version=0,
        config_number=1,
        user_words=(),
        reported_batches=[],
        uncertain_tool_call_ids=frozenset(),
    )
    for event in events:
        draft.process_event(event)
    return draft


@pytest.mark.parametrize(
    "last_events",
    [
        (DraftEvent.GENERATION_ENDED, DraftEvent.PLAYOUT_STARTED),
        (DraftEvent.PLAYOUT_STARTED, DraftEvent.GENERATION_ENDED),
    ],
)
def test_playout_may_start_before_or_after_generation_ends(last_events):
    draft = create_draft(DraftEvent.REQUEST_SENT, DraftEvent.TEXT_STARTED, *last_events)
    assert draft.state is DraftState.PLAYING_COMPLETE


def test_draft_without_text_cannot_start_playout():
    draft = create_draft(DraftEvent.REQUEST_SENT, DraftEvent.GENERATION_ENDED)
    with pytest.raises(
        RuntimeError, match="reply-1 cannot process event playout_started in state tool_calls"
    ):
        draft.process_event(DraftEvent.PLAYOUT_STARTED)
