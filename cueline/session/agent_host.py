"""The I/O behind the agent stack: it keeps each agent's latest revision, loads providers and runs hooks."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from cueline.agent import Agent
from cueline.messages.agent import (
    AgentConfigChanged,
    AgentDescription,
    AgentStackState,
    HandoffRequested,
    OnEnterCompleted,
)
from cueline.messages.journal import AgentUpdated
from cueline.messages.session import ErrorOccurred
from cueline.runtime.dispatcher import Dispatcher
from cueline.runtime.tasks import TaskSet
from cueline.session.agent_registry import AgentInstance, AgentRegistry
from cueline.session.agent_updates import decode_update, encode_update, get_agent_key


class SessionAgentHost:
    """Implements `AgentHost`. It survives a crash of the actors."""

    def __init__(
        self,
        registry: AgentRegistry,
        dispatcher: Dispatcher,
        tasks: TaskSet,
        *,
        run_on_enter_hook: Callable[[Agent], Awaitable[None]],
        stored_updates: Iterable[AgentUpdated],
        is_resumed: bool,
    ) -> None:
        self._registry = registry
        self._send = dispatcher.send
        self._tasks = tasks
        self._run_on_enter_hook = run_on_enter_hook
        self._latest_revisions: dict[int, AgentInstance] = {}  # by agent id, for those that were updated
        self._running_hook_counts = Counter[int]()  # by agent id, which may be activated again meanwhile
        self._handoff_count = 0
        self.pending_handoffs: list[HandoffRequested] = []
        """The application's requests that `stack_state` does not reflect yet."""
        self._unapplied_updates = defaultdict[str, list[AgentUpdated]](list)  # by agent key
        for update in stored_updates:
            self._unapplied_updates[update.agent_key].append(update)
        initial = self._apply_stored_updates(registry.active)
        initial.is_loaded = True
        registry.active = initial
        self.stack_state = AgentStackState(
            base_agent_id=initial.agent_id,
            active_agent_id=initial.agent_id,
            active_config_number=initial.config.number,
            activated_agent_ids=(initial.agent_id,) if is_resumed else (),
        )
        dispatcher.add_listener(AgentConfigChanged, self._handle_config_changed)
        dispatcher.add_listener(AgentUpdated, self._apply_revocation)

    @property
    def base_agent(self) -> Agent:
        """The agent that owns the session, with its updates."""
        return self._get_latest_revision(self.stack_state.base_agent_id).source_agent

    @property
    def is_on_enter_running(self) -> bool:
        """Whether the active agent's `on_enter` hook is running."""
        return self._running_hook_counts[self.stack_state.active_agent_id] > 0

    def describe_agent(self, agent_id: int) -> AgentDescription:
        """Return the agent's configuration with all updates applied."""
        instance = self._get_latest_revision(agent_id)
        return AgentDescription(
            config=instance.config,
            greeting=instance.agent.greeting,
            has_on_enter=instance.agent.on_enter is not None,
            is_on_enter_running=self._running_hook_counts[agent_id] > 0,
        )

    def apply_agent_stack(self, state: AgentStackState) -> None:
        """Store `state`, and run the active agent's `on_enter` hook if `activation_count` has increased."""
        is_activation = state.activation_count > self.stack_state.activation_count
        self.stack_state = state
        self.pending_handoffs = [
            request
            for request in self.pending_handoffs
            if request.sequence_number > state.last_sequence_number
        ]
        instance = self._get_latest_revision(state.active_agent_id)
        if is_activation and instance.agent.on_enter is not None:
            self._running_hook_counts[instance.agent_id] += 1
            self._tasks.spawn(self._enter_agent(instance))

    def register_agent(self, agent: Agent) -> int:
        """Return the id of `agent`, after applying the updates that earlier sessions made to it."""
        agent_id = self._registry.register(agent).agent_id
        self._apply_stored_updates(self._get_latest_revision(agent_id))
        return agent_id

    def request_handoff(self, agent: Agent) -> None:
        """Send the application's request to hand off to `agent`."""
        self._handoff_count += 1
        request = HandoffRequested(self._handoff_count, self.register_agent(agent))
        self.pending_handoffs.append(request)
        self._send(request)

    def update_agent(self, changes: dict[str, Any]) -> None:
        """Replace fields of the base agent, or of the target of a handoff that was requested just before."""
        agent_id = (
            self.pending_handoffs[-1].agent_id if self.pending_handoffs else self.stack_state.base_agent_id
        )
        updated_agent = dataclasses.replace(self._get_latest_revision(agent_id).source_agent, **changes)
        self._add_revision(agent_id, updated_agent)
        declared_agent = self._registry[agent_id].source_agent
        self._send(
            encode_update(self._get_agent_key(agent_id), changes.keys(), updated_agent, declared_agent)
        )

    def _apply_revocation(self, update: AgentUpdated) -> None:
        """Remove the tools that a superseded session has revoked since this one opened."""
        if update.is_revocation:
            self._unapplied_updates[update.agent_key].append(update)
            self._apply_stored_updates(self._get_latest_revision(self.stack_state.base_agent_id))

    def _handle_config_changed(self, changed: AgentConfigChanged) -> None:
        instance = self._registry[changed.config.number]
        self._registry.active = instance
        if not instance.is_loaded and instance.load_task is None:
            instance.load_task = self._tasks.spawn(self._load_providers(instance))

    def _get_latest_revision(self, agent_id: int) -> AgentInstance:
        return self._latest_revisions.get(agent_id) or self._registry[agent_id]

    def _get_agent_key(self, agent_id: int) -> str:
        return get_agent_key(self._registry[agent_id].source_agent, is_initial=agent_id == 0)

    def _apply_stored_updates(self, instance: AgentInstance) -> AgentInstance:
        """Return `instance` with the updates that other sessions made to its agent."""
        agent = instance.source_agent
        declared_agent = self._registry[instance.agent_id].source_agent
        for update in self._unapplied_updates.pop(self._get_agent_key(instance.agent_id), ()):
            agent = decode_update(update, agent, declared_agent)
        return instance if agent is instance.source_agent else self._add_revision(instance.agent_id, agent)

    def _add_revision(self, agent_id: int, agent: Agent) -> AgentInstance:
        revision = self._registry.register(agent)
        revision.agent_id = agent_id
        self._latest_revisions[agent_id] = revision
        return revision

    async def _load_providers(self, instance: AgentInstance) -> None:
        try:
            await self._registry.load_providers(instance)
        except Exception as error:  # each request fails too, and the user then hears the error phrase
            message = f"the models of {instance.agent.name!r} did not load: {error!r}"
            self._send(ErrorOccurred("runtime", message))
        self._tasks.spawn(instance.tts.prefetch_phrases())

    async def _enter_agent(self, instance: AgentInstance) -> None:
        await self._run_on_enter_hook(instance.agent)
        self._running_hook_counts[instance.agent_id] -= 1
        if self._running_hook_counts[instance.agent_id] == 0:
            self._send(OnEnterCompleted(self._get_latest_revision(instance.agent_id).config.number))
