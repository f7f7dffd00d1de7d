"""Handoffs: only the active agent receives LLM requests, speaks and calls tools."""

from collections.abc import Iterator

from cueline.simulator.checker.analysis.call_analysis import CallAnalysis
from cueline.simulator.checker.analysis.intervals import Timeline, index_times
from cueline.simulator.checker.analysis.speech_sources import SpeechSource


def check_handoffs(analysis: CallAnalysis) -> Iterator[str]:
    """Yield each violation of the `handoffs` guarantee."""
    record = analysis.record
    if not (record.is_scripted and analysis.agent_changes):
        return
    agents = _ActiveAgents(analysis)
    for generation in analysis.tool_calls.generations:
        if generation.agent and generation.agent not in agents.get_candidates(generation.start_ms):
            yield f"the inactive agent {generation.agent} got an LLM request at {generation.start_ms} ms"
    for source in analysis.speech.played_sources:
        if not source.may_continue_previous:
            yield from _check_speaking_agent(analysis, agents, source)
    yield from _check_stale_commits(analysis, agents)
    expected_agent = agents.handoffs.items[-1].agent if agents.handoffs else record.first_agent
    if record.close_events and record.last_agent not in {
        expected_agent,
        *agents.get_top_level(analysis.end_ms),
    }:
        yield f"the session ended with the agent {record.last_agent} instead of {expected_agent}"


class _ActiveAgents:
    def __init__(self, analysis: CallAnalysis) -> None:
        self._analysis = analysis
        handoffs = (activation for activation in analysis.activations if activation.is_handoff)
        self.handoffs = Timeline(analysis.usage, handoffs, lambda handoff: handoff.time_ms)

    def get_candidates(self, time_ms: float) -> set[str]:
        """Return the agents that may be active at `time_ms`. Any one of concurrent sub-dialogues may be."""
        usage = self._analysis.usage
        waits = self._analysis.input_waits.iter_overlapping(time_ms, time_ms)
        sub_dialogues = [wait for wait in waits if wait.agent]
        sub_agents = {wait.agent for wait in sub_dialogues if wait.agent}
        has_sub_dialogue = any(usage.is_inside(wait.start_ms, time_ms, wait.end_ms) for wait in sub_dialogues)
        # The top-level agent is active between the end of one sub-dialogue and the start of the next.
        are_all_running = all(usage.is_before(time_ms, wait.end_ms) for wait in sub_dialogues)
        if has_sub_dialogue and are_all_running:
            return sub_agents
        return sub_agents | self.get_top_level(time_ms)

    def get_top_level(self, time_ms: float) -> set[str]:
        """Return the agents that may be active at `time_ms`, ignoring sub-dialogues."""
        handoff_ms = self.handoffs.get_time_before(time_ms - self._analysis.usage.tie_ms)
        agents = {handoff.agent for handoff in self.handoffs.iter_between(handoff_ms, handoff_ms)}
        if not agents:
            agents.add(self._analysis.record.first_agent)
        return agents | {handoff.agent for handoff in self.handoffs.iter_near(time_ms, time_ms)}


def _check_stale_commits(analysis: CallAnalysis, agents: _ActiveAgents) -> Iterator[str]:
    update_times = (api_call.time_ms for api_call in analysis.record.get_api_calls("update"))
    change_times = index_times(analysis.usage, (*agents.handoffs.times, *update_times))
    commits: list[tuple[int, float, str]] = [
        (generation.start_ms, reply.start_ms, f"{reply} started")
        for reply, generation in analysis.speech.replies
    ]
    commits += (
        (tool_call.generation.start_ms, tool_call.admitted_ms, f"{tool_call.name} was admitted")
        for tool_call in analysis.tool_calls.admitted
        if tool_call.run and not tool_call.unconfirmed_original
    )
    for request_ms, commit_ms, description in commits:
        for change_ms in change_times.iter_inside(request_ms, commit_ms):
            if not any(wait.agent for wait in analysis.input_waits.iter_overlapping(change_ms, change_ms)):
                yield (
                    f"{description} at {commit_ms:.0f} ms,"
                    f" from a request older than the agent change at {change_ms} ms"
                )
                break


def _check_speaking_agent(
    analysis: CallAnalysis, agents: _ActiveAgents, source: SpeechSource
) -> Iterator[str]:
    """Queued text keeps its agent's TTS, even if another agent becomes active before it plays."""
    agent = source.clauses[0].words[0].agent
    times: list[float] = [source.start_ms]
    if source.api_call or source.end_request:
        times.append(source.created_at_ms)
        times += analysis.agent_changes.iter_between(source.created_at_ms, source.start_ms)
    if source.activation:  # a greeting resumes if a crash preceded its first audio
        times += analysis.crashes.iter_between(source.created_at_ms, source.start_ms)
    if not any(agent in agents.get_candidates(time_ms) for time_ms in times):
        yield f"the inactive agent {agent} started {source} at {source.start_ms} ms"
    elif source.generation and agent != source.generation.agent:
        yield f"{source} was generated by {source.generation.agent}, but spoken by {agent}"
