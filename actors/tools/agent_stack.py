"""Decides which agent is active: the base agent, or that of the sub-agent task that started last."""

from collections.abc import Callable

from msgspec.structs import replace

from cueline.actors.dependencies import AgentHost
from cueline.actors.tools.input_requests import InputRequests
from cueline.messages.agent import (
    GREETING_ID_PREFIX,
    AgentChanged,
    AgentConfigChanged,
    AgentStackState,
    HandoffRequested,
)
from cueline.messages.base import Message
from cueline.messages.journal import ActorsStarted
from cueline.messages.replies import ReplyRequested
from cueline.messages.speech import CancelUtterance, Say
from cueline.messages.tools import HandoffEffect


class AgentStack:
    """Applies handoffs, and activates agents with their greetings and `on_enter` hooks.

    Each step sends its messages first and saves its checkpoint last. After a crash between the two, the
    step is redone from the previous checkpoint, and skips the `AgentChanged` and `Say` that it had sent.
    """

    def __init__(
        self, send: Callable[[Message], None], host: AgentHost, input_requests: InputRequests
    ) -> None:
        self._send = send
        self._host = host
        self._input_requests = input_requests
        self._state: AgentStackState | None = None
        self._announced_handoff_count = 0
        self._sent_say_ids: tuple[str, ...] = ()
        self._is_closed = False

    def restore(self, started: ActorsStarted) -> None:
        """Continue from the checkpoint in `started`, and apply the requests that it does not reflect."""
        self._state = started.agent_stack
        self._sent_say_ids = started.recent_say_ids
        announcements = [entry for entry in started.session_entries if isinstance(entry, AgentChanged)]
        self._announced_handoff_count = len(announcements)
        for request in started.pending_handoffs:
            self.handle_request(request)

    def handle_request(self, request: HandoffRequested) -> None:
        """Apply the application's handoff, which ends all sub-agent tasks."""
        if self._state and request.sequence_number > self._state.last_sequence_number:
            state = replace(self._state, last_sequence_number=request.sequence_number)
            self._hand_off(state, request.agent_id, ends_sub_agents=True)

    def apply_effect(self, effect: HandoffEffect, execution_id: int) -> bool:
        """Apply a tool's handoff, and return whether the new agent speaks a greeting.

        A sub-agent's handoff ends all sub-agent tasks. After any other, the new agent waits for them to end.
        """
        state = self._state
        assert state
        if state.last_handoff_execution_id != execution_id:
            is_first_activation = effect.agent_id not in state.activated_agent_ids
            has_greeting = is_first_activation and bool(self._host.describe_agent(effect.agent_id).greeting)
            state = replace(
                state, last_handoff_execution_id=execution_id, last_handoff_has_greeting=has_greeting
            )
            self._hand_off(state, effect.agent_id, ends_sub_agents=effect.is_from_sub_agent)
        return state.last_handoff_has_greeting

    def reconcile(self) -> None:
        """Activate the agent at the top of the stack, or publish its update, if either is due."""
        if self._state:
            self._save_state(self._activate_top_agent(self._state))

    def close(self) -> None:
        """Stop activating agents. A later handoff still changes the base agent."""
        self._is_closed = True

    def _hand_off(self, state: AgentStackState, agent_id: int, *, ends_sub_agents: bool) -> None:
        handoff_count = state.handoff_count + 1
        if handoff_count > self._announced_handoff_count:
            self._send(AgentChanged(self._host.describe_agent(agent_id).config.name))
        if ends_sub_agents:
            self._input_requests.cancel_sub_agents()
        state = replace(
            state, base_agent_id=agent_id, is_activation_pending=True, handoff_count=handoff_count
        )
        self._save_state(self._activate_top_agent(state))

    def _activate_top_agent(self, state: AgentStackState) -> AgentStackState:
        if self._is_closed:
            return state
        sub_agent_ids = self._input_requests.get_sub_agent_ids()
        agent_ids = [state.base_agent_id, *sub_agent_ids]
        agent_id = agent_ids[-1]
        is_first_activation = agent_id not in state.activated_agent_ids
        is_activation = is_first_activation if sub_agent_ids else state.is_activation_pending
        agent = self._host.describe_agent(agent_id)
        if is_activation or agent.config.number != state.active_config_number:
            is_entering = agent.is_on_enter_running or (is_activation and agent.has_on_enter)
            self._send(AgentConfigChanged(agent.config, is_entering))
            state = replace(state, active_agent_id=agent_id, active_config_number=agent.config.number)
        greeting_agent_id = state.greeting_agent_id
        if greeting_agent_id is not None and (is_activation or greeting_agent_id not in agent_ids):
            self._send(CancelUtterance(_get_greeting_id(greeting_agent_id)))  # no effect if it has started
            state = replace(state, greeting_agent_id=None)
        if not is_activation:
            return state
        state = replace(state, activation_count=state.activation_count + 1)
        if not sub_agent_ids:
            state = replace(state, is_activation_pending=False)
        if is_first_activation:
            state = replace(state, activated_agent_ids=(*state.activated_agent_ids, agent_id))
        if is_first_activation and agent.greeting:
            state = replace(state, greeting_agent_id=agent_id)
            if _get_greeting_id(agent_id) not in self._sent_say_ids:
                self._send(Say(_get_greeting_id(agent_id), agent.greeting))
        elif sub_agent_ids:
            self._send(ReplyRequested(continues_tool_loop=True))
        return state

    def _save_state(self, state: AgentStackState) -> None:
        if state != self._state:
            self._state = state
            self._host.apply_agent_stack(state)


def _get_greeting_id(agent_id: int) -> str:
    return f"{GREETING_ID_PREFIX}{agent_id + 1}"
