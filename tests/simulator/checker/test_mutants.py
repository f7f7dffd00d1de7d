"""Mutation tests: each breaks the mechanism of one guarantee, and the checker must report that guarantee."""

import re

import pytest
from msgspec.structs import replace

from cueline.actors.agreement import is_confirmation
from cueline.actors.replies import chat_context
from cueline.actors.replies.context_window import ContextWindow
from cueline.actors.replies.conversation import Conversation
from cueline.actors.replies.history import History, ToolCallBatch
from cueline.actors.replies.speculator import Speculator
from cueline.actors.replies.tool_steps import ToolStepCounter
from cueline.actors.speech.filler import FillerTimer
from cueline.actors.speech.markdown import MarkdownFilter
from cueline.actors.speech.output import AudioOutput
from cueline.actors.speech.playout_buffer import PlayoutBuffer
from cueline.actors.speech.queue import SpeechQueue
from cueline.actors.speech.synthesizer import Synthesizer
from cueline.actors.tools import admission, confirmation, duplicates, executor, result_text
from cueline.actors.tools.end_call import EndCallController
from cueline.actors.tools.executor import ToolExecutor
from cueline.actors.turns import settlement
from cueline.actors.turns.agent_state import AgentStateCache
from cueline.actors.turns.coverage import TranscriptCoverage
from cueline.actors.turns.detector import TurnDetector
from cueline.actors.turns.settlement import Settlement
from cueline.actors.turns.turn_builder import TurnBuilder
from cueline.messages.agent import AgentConfigChanged
from cueline.messages.session import Gates, Interrupted
from cueline.messages.speech import PlayAudio
from cueline.messages.tool_status import parse_status
from cueline.messages.tools import CallChanged, ToolCallRecord
from cueline.messages.turns import InputDiscarded
from cueline.providers._output.filter import OutputFilter
from cueline.runtime.tasks import TaskSet
from cueline.session.card_numbers import CardNumberDetector
from cueline.session.dtmf import DtmfCollector
from cueline.session.tool_runner import ToolTask
from cueline.simulator import simulate
from cueline.simulator.fuzzer.generator import generate_scenario
from tests.support.mutations import (
    add_method_hook,
    disable_duplicate_detection,
    ignore_message_type,
    rewrite_result,
    rewrite_sent_messages,
)
from tests.support.paths import SCENARIO_DIRECTORY

SEEDS = range(1000)  # these pass on the unmodified runtime


def keep_write_gate_open(monkeypatch):
    rewrite_sent_messages(monkeypatch, TurnDetector, Gates, lambda gates: replace(gates, writes=True))


def ignore_results_during_reply(monkeypatch):
    monkeypatch.setattr(History, "get_uncertain_ids", lambda _: frozenset())


def cancel_writes_on_interruption(monkeypatch):
    def cancel_running_tools(self, message):
        for run_id in self._scheduler.active if isinstance(message, Interrupted) else ():
            self._runner.cancel(run_id)

    add_method_hook(monkeypatch, ToolExecutor, "receive", cancel_running_tools)


def report_results_only_after_user_turn(monkeypatch):
    monkeypatch.setattr(Conversation, "is_reply_due", property(lambda self: self.pending_turn is not None))


def keep_reports_pending(monkeypatch):
    original_set_status = History.set_status
    monkeypatch.setattr(
        History, "set_status", lambda self, batches, _: original_set_status(self, batches, "due")
    )


def play_say_during_other_utterance(monkeypatch):
    def play_queued_says(self, _):
        for say in [
            utterance
            for utterance in self._queued.values()
            if utterance.kind == "say" and utterance.is_ready and self._playing
        ]:
            for speech in say.clauses[0].take_audio():
                self.send(PlayAudio(speech, interruptible=True))

    add_method_hook(monkeypatch, SpeechQueue, "receive", play_queued_says)


def ignore_interruptions_in_speech_actors(monkeypatch):
    ignore_message_type(monkeypatch, AudioOutput, Interrupted)
    ignore_message_type(monkeypatch, SpeechQueue, Interrupted)


def count_sent_words_as_played(monkeypatch):
    monkeypatch.setattr(
        PlayoutBuffer, "get_completed_words", lambda self, position: self.get_started_words(position + 400)
    )


def disable_fillers(monkeypatch):
    monkeypatch.setattr(FillerTimer, "deadline_ms", None)


def leak_tasks_on_close(monkeypatch):
    async def skip_cancellation(*_):
        pass

    monkeypatch.setattr(TaskSet, "cancel_and_wait", skip_cancellation)
    monkeypatch.setattr(TaskSet, "cancel", lambda _: None)


def keep_tts_after_handoff(monkeypatch):
    ignore_message_type(monkeypatch, SpeechQueue, AgentConfigChanged)


def keep_drafts_after_handoff(monkeypatch):
    original_commit = ToolExecutor._commit
    monkeypatch.setattr(Speculator, "_drop_uncommitted_draft", lambda *_: None)
    monkeypatch.setattr(
        ToolExecutor,
        "_commit",
        lambda self, query: original_commit(self, replace(query, role=self._config.number)),
    )


def accept_any_confirmation_answer(monkeypatch):
    monkeypatch.setattr(confirmation, "is_confirmation", lambda *_: True)


def accept_partly_played_prompt(monkeypatch):
    monkeypatch.setattr(confirmation, "contains_phrase", lambda *_: True)


def force_idle_state(monkeypatch):
    add_method_hook(
        monkeypatch, EndCallController, "get_deadline", lambda self: setattr(self, "_is_agent_idle", True)
    )


def treat_running_tools_as_idle(monkeypatch):
    monkeypatch.setattr(ToolCallBatch, "has_active_tool", False)


def disable_private_keys(monkeypatch):
    monkeypatch.setattr(DtmfCollector, "is_private", False)


def disable_result_redaction(monkeypatch):
    monkeypatch.setattr(ToolTask, "redact", lambda _, text: text)


def skip_shape_hook(monkeypatch):
    monkeypatch.setattr(
        Synthesizer, "_append_chunks", lambda _, utterance, chunks: utterance.append_clauses(chunks)
    )


def truncate_context_to_last_message(monkeypatch):
    monkeypatch.setattr(
        ContextWindow,
        "_evict_old_messages",
        lambda self: setattr(self, "_recent_messages", self._recent_messages[-1:]),
    )


def start_writes_after_transcript_timeout(monkeypatch):
    def settle_lost_input(state, *_):
        return state._replace(status="settled") if state.status == "lost" else state

    rewrite_result(monkeypatch, Settlement, "evaluate_input", settle_lost_input)


def ignore_untranscribed_audio(monkeypatch):
    monkeypatch.setattr(TranscriptCoverage, "sustain_voice", lambda _: None)


def ignore_changed_finals(monkeypatch):
    def keep_interim_text(self, segment, transcript, spoken_ms):
        if transcript.final and segment.text:
            transcript = replace(transcript, text=segment.text)
        original_update_segment(self, segment, transcript, spoken_ms)

    original_update_segment = TurnBuilder._update_segment
    monkeypatch.setattr(TurnBuilder, "_update_segment", keep_interim_text)


def play_replies_on_interims(monkeypatch):
    rewrite_sent_messages(monkeypatch, TurnDetector, Gates, lambda gates: replace(gates, allows_replies=True))


def drop_backchannel_events(monkeypatch):
    rewrite_sent_messages(
        monkeypatch,
        TurnDetector,
        InputDiscarded,
        lambda event: None if event.reason == "backchannel" else event,
    )


def drop_noise_events(monkeypatch):
    monkeypatch.setattr(TranscriptCoverage, "take_noise_count", lambda _: 0)


def count_duplicate_finals_twice(monkeypatch):
    monkeypatch.setattr(settlement, "find_restatement", lambda *_: None)


def drop_refusal_events(monkeypatch):
    rewrite_sent_messages(
        monkeypatch,
        ToolExecutor,
        CallChanged,
        lambda event: None if event.record.state == "refused" else event,
    )


def drop_tool_calls_without_reason(monkeypatch):
    monkeypatch.setattr(result_text, "describe_drop", lambda _: "")


def treat_old_agent_text_as_echo(monkeypatch):
    def add_old_text(context, state_cache, *_):
        state_cache.old_text = f"{getattr(state_cache, 'old_text', '')} {context.agent_text}"[-2000:]
        return replace(context, agent_text=state_cache.old_text) if context.agent_text else context

    rewrite_result(monkeypatch, AgentStateCache, "get_context", add_old_text)


def allow_duplicate_after_other_arguments(monkeypatch):
    def keep_latest_tool_call(candidates, new_run, ledger, _):
        latest_runs = [run for run in ledger if run.tool.name == new_run.tool.name][-1:]
        return [
            candidate
            for candidate in candidates
            if candidate.cause != "same" or candidate.earlier in latest_runs
        ]

    rewrite_result(monkeypatch, admission, "find_suspects", keep_latest_tool_call)


def ignore_again_flag(monkeypatch):
    monkeypatch.setattr(duplicates, "_is_overridden", lambda *_: False)


def disable_tools_after_refusal(monkeypatch):
    rewrite_result(
        monkeypatch,
        ToolStepCounter,
        "allows_tool_calls",
        lambda is_allowed, step_counter, *_: is_allowed and not step_counter.consecutive_refusal_count,
    )


def accept_yes_with_reservation(monkeypatch):
    def ignore_reservations(text, language):
        return is_confirmation(text, replace(language, reservations=("but",)))

    monkeypatch.setattr(confirmation, "is_confirmation", ignore_reservations)
    monkeypatch.setattr(executor, "is_confirmation", ignore_reservations)


def parse_status_from_result(monkeypatch):
    def get_status(record):
        return parse_status(record.output) if record.state == "done" else original_get_status(record)

    original_get_status = ToolCallRecord.status.fget
    monkeypatch.setattr(ToolCallRecord, "status", property(get_status))


def send_whole_results(monkeypatch):
    monkeypatch.setattr(chat_context, "truncate_result", lambda result, _: result)


def report_transfer_timeout_as_failure(monkeypatch):
    monkeypatch.setattr(
        result_text, "describe_unknown_transfer", lambda **_: result_text.describe_refused_transfer("")
    )


def speak_reasoning(monkeypatch):
    monkeypatch.setattr(
        OutputFilter, "feed", lambda _, delta: delta.replace("<think", " ").replace("</think", " ")
    )


def speak_tags_as_words(monkeypatch):
    original_feed = MarkdownFilter.feed
    monkeypatch.setattr(
        MarkdownFilter,
        "feed",
        lambda self, delta: original_feed(self, delta.replace("[", "").replace("]", "")),
    )


def disclose_card_numbers(monkeypatch):
    monkeypatch.setattr(CardNumberDetector, "classify_entry", lambda *_: False)


def disclose_keys_after_private_request(monkeypatch):
    add_method_hook(
        monkeypatch, DtmfCollector, "handle_key", lambda self, _: setattr(self, "_is_private_default", False)
    )


def delay_reports_after_finish(monkeypatch):
    def is_reply_due(conversation):
        batches = [entry for entry in conversation.history.entries if isinstance(entry, ToolCallBatch)]
        has_finished = any(
            record.call.name == "finish" for batch in batches for record in batch.records.values()
        )
        is_delayed = has_finished and conversation.history.get_batches("running")
        return not is_delayed and original_is_reply_due(conversation)

    original_is_reply_due = Conversation.is_reply_due.fget
    monkeypatch.setattr(Conversation, "is_reply_due", property(is_reply_due))


def grant_stale_commits(monkeypatch):
    def commit_as_fresh(self, query):
        original_commit(
            self,
            replace(
                query,
                epoch=self._epoch,
                ledger_version=self._scheduler.ledger_version,
                config_number=self._config.number,
            ),
        )

    original_commit = ToolExecutor._commit
    monkeypatch.setattr(ToolExecutor, "_commit", commit_as_fresh)


# Each mutation, with a regular expression for the violation that it must cause.
SEED_MUTATIONS = {
    keep_write_gate_open: "invisible drafts",
    ignore_results_during_reply: "fresh replies",
    disable_duplicate_detection: "writes once",
    cancel_writes_on_interruption: "no lost outcome",
    report_results_only_after_user_turn: "told once",
    keep_reports_pending: "told once",
    play_say_during_other_utterance: "one voice",
    ignore_interruptions_in_speech_actors: "clean cut",
    count_sent_words_as_played: "true history",
    truncate_context_to_last_message: "true history",
    disable_fillers: "no dead air",
    leak_tasks_on_close: "clean close",
    keep_tts_after_handoff: "handoffs",
    keep_drafts_after_handoff: "handoffs",
    accept_any_confirmation_answer: "confirmation",
    accept_partly_played_prompt: "confirmation",
    force_idle_state: "ending",
    treat_running_tools_as_idle: "idle callers",
    disable_private_keys: "private keys",
    disable_result_redaction: "sensitive tools",
    skip_shape_hook: "shaping",
    start_writes_after_transcript_timeout: "settled input: .* on the interim transcript",
    ignore_untranscribed_audio: "settled input: .* (while the caller was speaking|with no transcript)",
    ignore_changed_finals: "settled input: .* which the caller never said",
    play_replies_on_interims: "settled input: .* while the final of .* was due",
    drop_backchannel_events: "no lost input: .* is in no turn",
    drop_noise_events: "no lost input: .* has no transcript and no noise event",
    count_duplicate_finals_twice: "no lost input: .* more often than",
    drop_refusal_events: "no lost input: .* neither ran nor was refused",
    drop_tool_calls_without_reason: "no lost input: .* did not run",
    treat_old_agent_text_as_echo: "no lost input: .* wrongly discarded as echo",
    allow_duplicate_after_other_arguments: "writes once: .* an identical tool call had already been made",
    ignore_again_flag: "writes once: .* was refused .* although",
    disable_tools_after_refusal: "writes once: .* disabled tool calls",
    accept_yes_with_reservation: "confirmation: .* 'Yes, actually make it",
    parse_status_from_result: "no lost outcome: .* returned, but the history has",
    send_whole_results: "no lost outcome: .* characters of one result",
    report_transfer_timeout_as_failure: "ending: .* result of a transfer",
    speak_reasoning: "model output: .*hidden",
    speak_tags_as_words: "model output: '(laughs|sympathetic)'",
    disclose_card_numbers: "private keys: .* the card number",
    disclose_keys_after_private_request: "private keys: .* the private key",
}
# Few seeds have the timing that exposes these mutations, so each has its own scenario.
SCENARIO_MUTATIONS = {
    delay_reports_after_finish: (
        "outcome-during-sub-dialogue",
        "told once: the result of pay was unreported",
    ),
    grant_stale_commits: ("stale-commit-is-refused", "handoffs: refund was admitted .* older than"),
}


@pytest.mark.parametrize("mutation", SEED_MUTATIONS, ids=lambda mutation: mutation.__name__)
def test_fuzzer_detects_mutation(monkeypatch, mutation):
    mutation(monkeypatch)
    violations = (violation for seed in SEEDS for violation in simulate(generate_scenario(seed)).violations)
    assert any(re.match(SEED_MUTATIONS[mutation], violation) for violation in violations)


@pytest.mark.parametrize("mutation", SCENARIO_MUTATIONS, ids=lambda mutation: mutation.__name__)
def test_scenario_detects_mutation(monkeypatch, mutation):
    scenario_name, pattern = SCENARIO_MUTATIONS[mutation]
    path = SCENARIO_DIRECTORY / f"{scenario_name}.toml"
    assert simulate(path).problems == []
    mutation(monkeypatch)
    assert any(re.match(pattern, violation) for violation in simulate(path).violations)
