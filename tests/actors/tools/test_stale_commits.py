"""The ToolExecutor refuses a commit whose draft saw an older epoch, ledger version or agent."""

import pytest
from msgspec.structs import replace

from cueline.actors.replies.speculator import Speculator
from cueline.actors.tools.executor import ToolExecutor
from cueline.messages.replies import CommitGranted, CommitQuery, CommitStale
from cueline.simulator import simulate
from tests.support.mutations import rewrite_sent_messages
from tests.support.paths import SCENARIO_DIRECTORY
from tests.support.scenarios import CALL_BOOK_RULE, REPORT_BOOKING_RULE, build_utterance, run_scenario


@pytest.fixture
def responses(monkeypatch):
    """The ToolExecutor's response to each `CommitQuery`."""
    sent_responses = []

    def record_response(response):
        sent_responses.append(response)
        return response

    rewrite_sent_messages(monkeypatch, ToolExecutor, CommitGranted | CommitStale, record_response)
    return sent_responses


@pytest.mark.parametrize("field_name", ["epoch", "ledger_version", "config_number"])
def test_outdated_query_gets_commit_stale_and_admits_no_tool_call(monkeypatch, responses, field_name):
    def outdate_first_query(query):
        return query if responses else replace(query, **{field_name: getattr(query, field_name) - 1})

    rewrite_sent_messages(monkeypatch, Speculator, CommitQuery, outdate_first_query)
    result = run_scenario(
        build_utterance(0, "Book Tuesday."), tools={"book": {}}, model=[REPORT_BOOKING_RULE, CALL_BOOK_RULE]
    )
    assert [type(response) for response in responses] == [CommitStale, CommitGranted, CommitGranted]
    first_request, second_request, _ = result.requests
    assert first_request.tool_calls == second_request.tool_calls
    assert [run.start for run in result.runs] == [second_request.end]


def test_handoff_during_playback_makes_the_replys_tool_call_stale(responses):
    result = simulate(SCENARIO_DIRECTORY / "stale-commit-is-refused.toml")
    assert sum(isinstance(response, CommitStale) for response in responses) == 1
    assert [run.tool.name for run in result.runs] == []
