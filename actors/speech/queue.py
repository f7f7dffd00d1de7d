"""The SpeechQueue: plays one utterance at a time, and plays a filler when a silence gets too long."""

from typing import assert_never

from cueline.actors.dependencies import ActorDependencies
from cueline.actors.speech.clause import Clause
from cueline.actors.speech.filler import FillerTimer
from cueline.actors.speech.question import QuestionTracker
from cueline.actors.speech.synthesizer import Synthesizer
from cueline.actors.speech.tokenizer import SentenceTokenizer, TextChunk
from cueline.actors.speech.utterance import Utterance, UtteranceEvent, UtteranceState
from cueline.actors.text import join_words
from cueline.messages.agent import AgentConfig, AgentConfigChanged
from cueline.messages.audio import Speech
from cueline.messages.journal import ActorsStarted
from cueline.messages.session import Closing, Gates, Interrupted, StateChanged
from cueline.messages.speech import (
    AudioSynthesized,
    CancelUtterance,
    EndOfSentence,
    FirstAudioReady,
    PlayAudio,
    PlayoutOffered,
    PlayoutStateChanged,
    ReplyComplete,
    ReplyText,
    ReplyTruncated,
    Say,
    SayFiller,
    SentencePlayed,
    SpeechEnded,
    SpeechProgressed,
    SpeechStarted,
    StartPlayout,
    StopAfterSentence,
    SynthesisEnded,
    UtteranceKind,
)
from cueline.messages.tools import ToolInputWaitChanged
from cueline.messages.turns import CallerWords
from cueline.runtime.actor import Actor
from cueline.runtime.dispatcher import Dispatcher

AcceptedMessage = (
    ReplyText
    | ReplyComplete
    | Say
    | SayFiller
    | AudioSynthesized
    | SynthesisEnded
    | StartPlayout
    | CancelUtterance
    | StopAfterSentence
    | SentencePlayed
    | Gates
    | CallerWords
    | StateChanged
    | AgentConfigChanged
    | ToolInputWaitChanged
    | ActorsStarted
    | Interrupted
    | Closing
)

_MIN_BUFFERED_AUDIO_MS = 350
"""While the AudioOutput has more audio than this, new chunks are buffered and later sent together."""
_ECHO_CONTEXT_CLAUSES = 2
"""How many clauses before the current sentence the caller's microphone may still echo."""


class SpeechQueue(Actor[AcceptedMessage]):
    """Owns the queued utterances and the playout slot."""

    def __init__(self, dispatcher: Dispatcher, dependencies: ActorDependencies, agent: AgentConfig) -> None:
        super().__init__(dispatcher)
        self._agent = agent
        self._synthesizer = Synthesizer(self, dependencies.models)
        self._queued: dict[str, Utterance] = {}
        self._playing: Utterance | None = None
        self._offered_reply: Utterance | None = None
        self._filler_timer = FillerTimer(agent.settings)
        self._filler_count = 0
        self._question_tracker = QuestionTracker()
        self._gates = Gates()
        self._published_state = PlayoutStateChanged()
        self._is_closed = False

    def receive(self, message: AcceptedMessage) -> None:
        """Apply `message` to the utterance that it names, or to the queue as a whole."""
        match message:
            case AudioSynthesized(utterance_id, clause_id, chunk):
                utterance = self._find_utterance(utterance_id)
                if utterance and (clause := utterance.find_clause(clause_id)):
                    self._on_audio(utterance, clause, chunk)
            case ReplyText(utterance_id, text):
                self._synthesizer.append_reply_text(self._get_or_create_reply(utterance_id), text)
            case SynthesisEnded(utterance_id, clause_id, failed):
                utterance = self._find_utterance(utterance_id)
                if utterance and (clause := utterance.find_clause(clause_id)):
                    self._synthesizer.end_synthesis(utterance, clause, failed=failed)
            case SentencePlayed():
                self._on_sentence_played(message)
            case StateChanged():
                self._filler_timer.record_agent_state(message, self.now())
            case CallerWords():
                self._filler_timer.record_transcript(message, self.now())
            case Gates():
                self._gates = message
            case ReplyComplete(utterance_id, failed):
                self._synthesizer.end_reply_text(self._get_or_create_reply(utterance_id), failed=failed)
            case Say():
                self._queue_say(message)
            case SayFiller(utterance_id, text):
                self._queue_filler(utterance_id, text)
            case StartPlayout(utterance_id):
                self._start_playout(self._queued[utterance_id])
            case CancelUtterance(utterance_id):
                if utterance := self._queued.get(utterance_id):
                    self._drop_utterance(utterance)
            case StopAfterSentence(utterance_id):
                if self._playing and self._playing.id == utterance_id:
                    self._playing.is_stale = True
            case Interrupted():
                self._synthesizer.is_error_phrase_used = False
                self._question_tracker.close_question()
                self._filler_timer.record_interruption(self.now())
                self._interrupt_utterances(force=False)
            case AgentConfigChanged(agent):
                self._agent = agent
                self._filler_timer.settings = agent.settings
                self._drop_fillers()
            case ToolInputWaitChanged(_, is_waiting):
                if is_waiting:
                    self._filler_timer.reset_latency_start()
            case ActorsStarted():
                self._question_tracker.restore_state(message.entries)
                if message.is_after_crash:
                    self._filler_timer.restart_after_crash()
            case Closing():
                self._is_closed = True
                self._interrupt_utterances(force=True)
            case _:
                assert_never(message)

    def advance(self) -> None:
        """Continue the playing utterance or start the next one, and request the audio that is needed."""
        now_ms = self.now()
        stall_deadlines_ms = [
            self._synthesizer.flush_stalled_text(utterance, now_ms) for utterance in self._list_utterances()
        ]
        if self._playing:
            self._advance_playout(self._playing)
        filler_deadline_ms = None
        if self._playing:
            filler_deadline_ms = self._fill_stall(self._playing, now_ms)
        elif self._gates.allows_speech and not self._is_closed:
            filler_deadline_ms = self._select_next_utterance(now_ms)
        else:
            self._start_over_user_speech()
        self._synthesizer.start_synthesis(self._list_utterances())
        self._publish_playout_state()
        self.schedule_timer(filler_deadline_ms, *stall_deadlines_ms)

    # The queue

    def _list_utterances(self) -> list[Utterance]:
        return [self._playing, *self._queued.values()] if self._playing else [*self._queued.values()]

    def _find_utterance(self, utterance_id: str) -> Utterance | None:
        if self._playing and self._playing.id == utterance_id:
            return self._playing
        return self._queued.get(utterance_id)

    def _find_queued(self, kind: UtteranceKind) -> Utterance | None:
        for utterance in self._queued.values():
            if utterance.kind == kind:
                return utterance
        return None

    def _get_or_create_reply(self, utterance_id: str) -> Utterance:
        reply = self._find_utterance(utterance_id)
        if reply is None:
            agent = self._agent
            # A `shape` hook gets whole sentences, since it must see all of a number to redact it.
            tokenizer = SentenceTokenizer(agent.settings.language.code, whole_sentences=agent.has_shape_hook)
            reply = Utterance(id=utterance_id, kind="reply", agent=agent, tokenizer=tokenizer)
            self._queued[utterance_id] = reply
        return reply

    def _queue_say(self, say: Say) -> None:
        utterance = Utterance(
            id=say.utterance_id,
            kind="say",
            agent=self._agent,
            interruptible=say.interruptible,
            ignores_user_speech=say.ignores_user_speech,
        )
        self._queued[utterance.id] = utterance
        if say.audio:
            utterance.append_clauses([TextChunk(say.text, ends_sentence=True)])
            utterance.clauses[0].append_audio(say.audio)
            utterance.clauses[0].is_complete = True
        else:
            self._synthesizer.append_fixed_text(utterance, say.text)
        if self._is_closed:
            self._drop_utterance(utterance)

    def _queue_filler(self, utterance_id: str, text: str) -> None:
        if self._playing is None and self._find_queued("filler") is None:
            filler = Utterance(id=utterance_id, kind="filler", agent=self._agent)
            self._queued[utterance_id] = filler
            self._synthesizer.append_fixed_text(filler, text)

    def _on_audio(self, utterance: Utterance, clause: Clause, chunk: Speech) -> None:
        """Most chunks arrive long before they are needed, so they do not trigger `advance`."""
        is_playing = utterance is self._playing
        if not clause.has_audio:
            if not (is_playing or utterance.is_ready or utterance.speculative_clause):
                self.send(FirstAudioReady(utterance.id))
        elif not (is_playing and clause.has_started_playout):
            self.defer_advance()
        else:
            needed_at_ms = round(utterance.buffer_empty_at_ms) - _MIN_BUFFERED_AUDIO_MS
            if needed_at_ms > self.now():
                self.defer_advance(needed_at_ms)
        clause.append_audio(chunk)

    def _interrupt_utterances(self, *, force: bool) -> None:
        """The playing utterance ends in `advance`, after the AudioOutput has reported the played words."""
        for utterance in self._list_utterances():
            if not (force or utterance.interruptible):
                continue
            if utterance is self._playing:
                utterance.process_event(UtteranceEvent.INTERRUPTED)
                utterance.is_stale = False
            else:
                self._drop_utterance(utterance)

    def _drop_fillers(self) -> None:
        while filler := self._find_queued("filler"):
            self._drop_utterance(filler)

    def _drop_utterance(self, utterance: Utterance) -> None:
        del self._queued[utterance.id]
        if utterance.has_failed:  # Its error phrase never played.
            self._synthesizer.is_error_phrase_used = False
        utterance.truncate_clauses(0)
        if utterance.kind == "say":
            self.send(SpeechEnded.for_dropped_say(utterance.id))

    # Selecting the next utterance

    def _select_next_utterance(self, now_ms: int) -> int | None:
        """Start or offer the next utterance. If none is ready, return the time at which a filler is due."""
        utterance = self._find_ready_utterance()
        if utterance is None:
            deadline_ms = self._filler_timer.deadline_ms
            if deadline_ms is not None and now_ms >= deadline_ms and self._find_queued("filler") is None:
                self._filler_count += 1
                self._queue_filler(f"filler-{self._filler_count}", self._filler_timer.take_phrase(now_ms))
            return self._filler_timer.deadline_ms
        if utterance.kind != "reply":
            self._start_playout(utterance)
        elif utterance is not self._offered_reply:
            self._offered_reply = utterance
            self.send(PlayoutOffered(utterance.id))
        return None

    def _find_ready_utterance(self) -> Utterance | None:
        """A `say()` precedes a reply. A filler plays only if the first of those is not ready."""
        utterance = self._find_queued("say")
        if utterance is None and self._gates.allows_replies:
            utterance = self._find_queued("reply")
        if utterance and utterance.is_ready:
            return utterance
        filler = self._find_queued("filler")
        return filler if filler and filler.is_ready else None

    def _start_over_user_speech(self) -> None:
        for utterance in self._queued.values():
            if utterance.ignores_user_speech and utterance.is_ready:
                self._start_playout(utterance)
                return

    # Playout

    def _start_playout(self, utterance: Utterance) -> None:
        self._playing = self._queued.pop(utterance.id)
        utterance.process_event(UtteranceEvent.PLAYOUT_STARTED)
        utterance.buffer_empty_at_ms = self.now()
        self._drop_fillers()
        delay_ms = self._filler_timer.record_speech_start(utterance.kind, self.now())
        self.send(SpeechStarted(utterance.id, utterance.kind, delay_ms))
        self._advance_playout(utterance)

    def _advance_playout(self, utterance: Utterance) -> None:
        """Send one sentence at a time, so that a stale reply can stop at a sentence boundary."""
        if utterance.is_stale:
            self._truncate_stale_reply(utterance)
        may_start_sentence = self._gates.allows_playback or not utterance.interruptible
        state = utterance.state
        if state is UtteranceState.SENDING_SENTENCE or (
            state is UtteranceState.BETWEEN_SENTENCES and may_start_sentence
        ):
            self._send_sentence_audio(utterance)
        if utterance.is_finished:
            self._end_playout(utterance)

    def _send_sentence_audio(self, utterance: Utterance) -> None:
        end_index = utterance.find_sentence_end()
        for clause in utterance.clauses[utterance.next_clause_index : end_index]:
            if clause.unsent_chunks and not clause.has_started_playout:
                clause.has_started_playout = True
                utterance.process_event(UtteranceEvent.AUDIO_SENT)
                caption = utterance.get_text(end_index=utterance.next_clause_index + 1)
                self.send(SpeechProgressed(utterance.id, caption))
            for chunk in clause.take_audio():
                start_ms = max(utterance.buffer_empty_at_ms, self.now())
                utterance.buffer_empty_at_ms = start_ms + chunk.duration_ms
                self.send(PlayAudio(chunk, utterance.interruptible))
            if not clause.is_complete:
                return
            utterance.next_clause_index += 1
        if utterance.next_clause_index == end_index and end_index > utterance.sentence_start_index:
            utterance.process_event(UtteranceEvent.SENTENCE_SENT)
            is_last = utterance.tokenizer is None and end_index == len(utterance.clauses)
            self.send(EndOfSentence(is_last, utterance.has_failed))

    def _fill_stall(self, utterance: Utterance, now_ms: int) -> int | None:
        """A stalled utterance keeps the playout slot, so insert the filler into it. Return the deadline."""
        if not utterance.is_starved:
            return None
        settings = utterance.agent.settings
        if now_ms >= utterance.buffer_empty_at_ms + settings.still_working_ms:
            utterance.buffer_empty_at_ms = now_ms
            utterance.insert_builtin_phrase(settings.language.still_working)
        return round(utterance.buffer_empty_at_ms) + settings.still_working_ms + 1

    def _truncate_stale_reply(self, reply: Utterance) -> None:
        end_index = reply.find_sentence_end() if reply.is_mid_sentence else reply.sentence_start_index
        if end_index is None:
            return
        reply.is_stale = False
        if end_index < len(reply.clauses) or reply.tokenizer:
            reply.truncate_clauses(end_index)
            self.send(ReplyTruncated(reply.id, reply.get_text()))

    def _on_sentence_played(self, played: SentencePlayed) -> None:
        utterance = self._playing
        assert utterance, "the AudioOutput reported a sentence while no utterance was playing"
        sentence = utterance.record_played_sentence(played, self.now())
        if played.is_complete and utterance.kind != "filler":
            self._question_tracker.record_sentence(sentence)

    def _end_playout(self, utterance: Utterance) -> None:
        end_reason = utterance.end_reason
        if utterance.kind == "reply" and end_reason == "finished":
            self._synthesizer.is_error_phrase_used = False
        self._playing = None
        if any(clause.has_audio for clause in utterance.clauses):
            self._filler_timer.record_speech_end(utterance.audio_ended_at_ms)
        else:
            self._filler_timer.record_silent_utterance()
        self.send(
            SpeechEnded(utterance.id, utterance.kind, join_words(utterance.played_sentences), end_reason)
        )
        utterance.truncate_clauses(0)

    def _publish_playout_state(self) -> None:
        is_question_open = self._question_tracker.is_question_open
        playing = self._playing
        if playing:
            start_index = max(0, playing.sentence_start_index - _ECHO_CONTEXT_CLAUSES)
            state = PlayoutStateChanged(
                utterance_id=playing.id,
                recent_text=playing.get_text(start_index, playing.find_sentence_end()),
                is_question_open=is_question_open or playing.is_playing_final_question,
            )
        else:
            state = PlayoutStateChanged(is_question_open=is_question_open)
        if state != self._published_state:
            self._published_state = state
            self.send(state)
