"""Derives the required and the possible effects of the caller's DTMF key presses."""

import math

from cueline.messages.session import StateChanged
from cueline.simulator.checker.analysis.intervals import Intervals, index_times
from cueline.simulator.checker.record import InputWait, SessionRecord
from cueline.simulator.checker.tolerances import TRAILING_KEYS, ToleranceUsage


class DtmfIndex:
    """Classifies the key presses up to `end_ms` as input for a tool, input for a turn, or either."""

    def __init__(self, record: SessionRecord, usage: ToleranceUsage, end_ms: float) -> None:
        self._record = record
        self._usage = usage
        prompts = [wait for wait in record.input_waits if wait.agent is None]
        self.prompts = Intervals(
            prompts, lambda wait: (wait.start_ms - usage.tie_ms, wait.end_ms + usage.tie_ms)
        )
        """The DTMF prompts of tools, widened by the tie."""
        self.tool_input_times: list[float] = []
        """The key presses for which a tool may have been waiting."""
        self.interruption_times: list[float] = []
        """The key presses that must interrupt the agent."""
        self._turn_press_times: list[float] = []
        presses = index_times(usage, (time_ms for time_ms, _ in record.key_presses if time_ms <= end_ms))
        self._classify_presses(presses.times)
        for prompt in prompts:  # a tool's input may end before its prompt does; later keys go to a turn
            self._turn_press_times += [*presses.iter_between(prompt.start_ms, prompt.end_ms)][1:]
        self.turn_input_times = self._list_turn_input_times(prompts)
        """When DTMF input may have been added to a turn."""

    def _classify_presses(self, press_times: list[float]) -> None:
        last_tool_press_ms = -math.inf
        end_keys = self._record.settings.keypad_end_keys
        end_key_times = {time_ms for time_ms, key in self._record.key_presses if key in end_keys}
        for time_ms in press_times:
            prompts = [*self.prompts.iter_overlapping(time_ms, time_ms)]
            if prompts:
                self.tool_input_times.append(time_ms)
            if not any(self._usage.is_inside(prompt.start_ms, time_ms, prompt.end_ms) for prompt in prompts):
                self._turn_press_times.append(time_ms)
            if prompts:
                last_tool_press_ms = time_ms
            elif time_ms in end_key_times and self._usage.allow(TRAILING_KEYS, time_ms - last_tool_press_ms):
                last_tool_press_ms = -math.inf
            elif self._record.settings.keys_interrupt:
                self.interruption_times.append(time_ms)

    def _list_turn_input_times(self, prompts: list[InputWait]) -> list[float]:
        timeout_ms = self._record.settings.keypad_wait_ms
        presses = index_times(self._usage, self._turn_press_times)
        times = [*presses, *(time_ms + timeout_ms for time_ms in presses)]
        for prompt in prompts:
            if presses.get_next_time(prompt.start_ms - timeout_ms) <= prompt.start_ms:
                times.append(prompt.start_ms)
        if presses and not self._record.settings.keys_interrupt:
            silence_times = (
                time_ms
                for time_ms, event in self._record.events
                if isinstance(event, StateChanged) and event.state != "speaking"
            )
            silences = index_times(self._usage, silence_times)
            times += [silences.get_next_time(due_ms) for due_ms in times]
        return times
