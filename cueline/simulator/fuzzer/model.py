"""Generates the rules of a scripted LLM, which sometimes repeats tool calls or emits malformed ones."""

import json
from collections.abc import Iterator, Mapping

from cueline.messages.tools import STOP_TOOL_NAME
from cueline.simulator.fuzzer.arguments import Schema, generate_invalid_arguments, generate_valid_arguments
from cueline.simulator.fuzzer.rng import SeededRandom
from cueline.simulator.fuzzer.user import TOPICS
from cueline.simulator.scenario import ModelRule, ScriptedToolCall

# Every word contains the number of its reply, so the checker can attribute all audio to one reply.
_SENTENCES = ("A{n}, b{n} c{n}.", "D{n} e{n} ff{n} ggg{n}.", "H{n} iiii{n} jjjjjj{n}.")
_QUESTION = "K{n} l{n}?"
_ARGUMENT_SETS_PER_TOOL = 2  # few enough that duplicate tool calls are common


class ModelRuleGenerator:
    """Generates rules that call the tools in `schemas`, and stop those in `cancellable_names`."""

    def __init__(
        self, rng: SeededRandom, schemas: Mapping[str, Schema], cancellable_names: list[str]
    ) -> None:
        self._rng = rng
        self._schemas = schemas
        self._cancellable_names = cancellable_names
        self._argument_sets = {
            name: [generate_valid_arguments(rng, schema) for _ in range(_ARGUMENT_SETS_PER_TOOL)]
            for name, schema in schemas.items()
        }

    def generate_rules(self) -> tuple[ModelRule, ...]:
        """Return rules for any agent. The last one matches every request."""
        rules = [*self._generate_tool_status_rules()]
        for topic in TOPICS:
            rules += self._generate_topic_rules(topic)
        rules.append(ModelRule(say=self._generate_text()))
        if self._rng.draw_bool(0.2):
            rules.insert(0, ModelRule(retry_refused=True))
        return tuple(rules)

    def generate_agent_rules(self, agent_name: str) -> Iterator[ModelRule]:
        """Yield rules for `agent_name` only. If none matches, the rules for any agent apply."""
        rng = self._rng
        for topic in TOPICS:
            if rng.draw_bool(0.6):
                text = self._generate_text()
                preamble = text if rng.draw_bool(0.2) else ""
                yield ModelRule(
                    if_agent=agent_name, if_caller=topic, say=preamble, call=self._generate_tool_calls()
                )
        if rng.draw_bool(0.7):
            yield ModelRule(if_agent=agent_name, say=self._generate_text())

    def _generate_tool_status_rules(self) -> Iterator[ModelRule]:
        rng = self._rng
        for name in self._schemas:
            if rng.draw_bool(0.5):
                tool_calls = self._generate_tool_calls() if rng.draw_bool(0.25) else ()
                if name in self._cancellable_names and rng.draw_bool(0.7):
                    tool_calls = (ScriptedToolCall(tool=STOP_TOOL_NAME, args={"name": name}),)
                yield ModelRule(if_running=name, say=self._generate_text(), call=tool_calls)
            if rng.draw_bool(0.05):
                yield ModelRule(if_untold=name, say=self._generate_text(), call=self._generate_tool_calls())

    def _generate_topic_rules(self, topic: str) -> Iterator[ModelRule]:
        rng = self._rng
        if not self._schemas or rng.draw_bool(0.2):
            text = self._generate_text() if rng.draw_bool(0.85) else rng.draw_one_of("", "...", " ")
            yield ModelRule(if_caller=topic, say=text)
            return
        tool_calls = self._generate_tool_calls()
        first_tool = tool_calls[0].tool
        result_count = rng.draw_one_of(1, 1, 1, 2, 2, 3)
        if rng.draw_bool(0.2):  # the first result leads to a second tool step
            next_tool_calls = self._generate_tool_calls()
            next_tool = next_tool_calls[0].tool
            yield ModelRule(
                if_caller=topic, if_outcome=next_tool, count=result_count, say=self._generate_text()
            )
            yield ModelRule(if_caller=topic, if_outcome=first_tool, call=next_tool_calls)
        elif rng.draw_bool(0.9):
            yield ModelRule(
                if_caller=topic, if_outcome=first_tool, count=result_count, say=self._generate_text()
            )
        preamble = self._generate_text() if rng.draw_bool(0.35) else ""
        yield ModelRule(if_caller=topic, say=preamble, call=tool_calls, stubborn=rng.draw_bool(0.15))

    def _generate_text(self) -> str:
        rng = self._rng
        sentences = [*_SENTENCES[: rng.draw_one_of(1, 1, 2, 2, 3)]]
        if rng.draw_bool(0.2):
            sentences.append(_QUESTION)
        text = " ".join(sentences)
        omits_terminator = rng.draw_bool(0.05)
        return text[:-1] if omits_terminator else text

    def _generate_tool_calls(self) -> tuple[ScriptedToolCall, ...]:
        tool_call_count = self._rng.draw_one_of(1, 1, 1, 1, 2, 2, 3)
        return tuple(self._generate_tool_call() for _ in range(tool_call_count))

    def _generate_tool_call(self) -> ScriptedToolCall:
        rng = self._rng
        name = rng.choice(list(self._schemas))
        if rng.draw_bool(0.04):
            return ScriptedToolCall(tool="no_such_tool")
        if rng.draw_bool(0.08):
            return ScriptedToolCall(tool=name, args=generate_invalid_arguments(rng, self._schemas[name]))
        arguments = rng.choice(self._argument_sets[name])
        has_again_flag = rng.draw_bool(0.12)
        if "null" not in json.dumps(arguments):
            return ScriptedToolCall(tool=name, args=arguments, again=has_again_flag)
        # TOML has no null, so these arguments are stored as a JSON string.
        if has_again_flag:
            arguments = arguments | {"again": True}
        return ScriptedToolCall(tool=name, args=json.dumps(arguments))
