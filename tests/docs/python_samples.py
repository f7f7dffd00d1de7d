"""Runs a page's Python samples, and then exercises the agents, tools, classes and functions they define."""

import ast
import builtins
import dis
import inspect
import sys
from random import Random
from types import CodeType, ModuleType, SimpleNamespace

import msgspec

from cueline import LLM, STT, TTS, Agent, Session, Tool, Transport, events
from cueline.simulator import Scenario, run_virtual, simulate
from cueline.simulator.fuzzer.arguments import generate_valid_arguments
from tests.docs import sample_context

_PROTOCOLS_BY_ARGUMENT = {"transport": Transport, "stt": STT, "llm": LLM, "tts": TTS}
_MODULE_NAME = "sample"
_PIN = "4242"


class SampleInterpreter:
    """Runs the samples of one page in one namespace, so that a sample can use what earlier ones defined."""

    def __init__(self, monkeypatch):
        module = ModuleType(_MODULE_NAME)
        # `dataclasses` looks up the module of a class in `sys.modules`.
        monkeypatch.setitem(sys.modules, _MODULE_NAME, module)
        self._namespace = vars(module)

    def run_sample(self, sample):
        context_globals = sample_context.create_globals()
        self._namespace.update(context_globals)
        definitions = self._execute_code(sample)

        transport = context_globals["transport"]
        for name, value in definitions.items():
            available_arguments = context_globals | sample_context.create_extra_arguments(transport)
            _exercise_definition(name, value, available_arguments)
        tools = [value for value in definitions.values() if isinstance(value, Tool)]
        defines_agent = "agent" in definitions or any(
            isinstance(value, Agent) for value in definitions.values()
        )
        if tools and not defines_agent:
            _run_all_tools(Agent(tools=tools))
        if transport.session_count:
            assert transport.played_audio, "the sample's session played no audio"

    def _execute_code(self, sample):
        """Return the global variables that `sample` has defined or reassigned."""
        previous_namespace = dict(self._namespace)
        source = "\n" * sample.line_number + sample.code  # Tracebacks then show the page's line numbers.
        code = compile(source, sample.page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        _run_if_coroutine(eval(code, self._namespace))
        undefined_names = set(_find_loaded_globals(code)) - self._namespace.keys() - vars(builtins).keys()
        assert not undefined_names, f"the sample never defines {sorted(undefined_names)}"
        return {
            name: value
            for name, value in self._namespace.items()
            if previous_namespace.get(name) is not value
        }


def _exercise_definition(name, value, available_arguments):
    if isinstance(value, Agent):
        _run_all_tools(value)
    elif inspect.isclass(value) and value.__module__ == _MODULE_NAME:
        _exercise_class(value, available_arguments)
    elif inspect.isfunction(value) and value.__module__ == _MODULE_NAME:
        _exercise_function(name, value, available_arguments)


def _exercise_function(name, function, available_arguments):
    arguments = _select_arguments(function, available_arguments)
    is_test = name.startswith("test")
    if is_test:
        assert arguments is not None, f"{name} needs an unknown fixture"
    if name == "agent" and arguments == {}:
        _run_all_tools(_run_if_coroutine(function()))
    elif arguments or is_test:
        _run_if_coroutine(function(**arguments))


def _exercise_class(sample_class, available_arguments):
    if sample_class.__name__.startswith("Test"):
        for method_name in dir(sample_class):
            if method_name.startswith("test"):
                _run_if_coroutine(getattr(sample_class(), method_name)())
    for argument_name, protocol in _PROTOCOLS_BY_ARGUMENT.items():
        if _implements_protocol(sample_class, protocol):
            arguments = _select_arguments(sample_class, available_arguments)
            assert arguments is not None, f"sample_context.py lacks an argument of {sample_class.__name__}"
            session_arguments = sample_context.create_globals() | {argument_name: sample_class(**arguments)}
            run_virtual(_check_session(**session_arguments))


def _implements_protocol(sample_class, protocol):
    return all(hasattr(sample_class, name) for name in vars(protocol) if not name.startswith("_"))


def _run_if_coroutine(result):
    return run_virtual(result) if inspect.iscoroutine(result) else result


def _find_loaded_globals(code):
    """Yield the global names that `code` reads, including those in functions that are never called."""
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _find_loaded_globals(constant)


def _select_arguments(function, available_arguments):
    """Return the required arguments of `function`, or None if one is not in `available_arguments`."""
    parameters = inspect.signature(function).parameters.values()
    required_names = {parameter.name for parameter in parameters if parameter.default is parameter.empty}
    if not required_names <= available_arguments.keys():
        return None
    return {name: available_arguments[name] for name in required_names}


async def _check_session(agent, transport, **providers):
    """Run a session, and assert that it commits the caller's question and plays a reply."""
    async with Session(agent, transport, **providers) as session:
        session_events = [event async for event in session.events()]
    _assert_no_errors(session_events)
    turn_texts = [event.text for event in session_events if isinstance(event, events.TurnCommitted)]
    assert turn_texts == [sample_context.QUESTION], turn_texts
    played_texts = [event.heard for event in session_events if isinstance(event, events.SpeechEnded)]
    assert any(played_texts), "the session played no text"


def _run_all_tools(agent):
    """Assert that `agent` answers a question, and that each of its tools runs with valid arguments."""
    transcript = _simulate_session(agent, [{"say": sample_context.ANSWER}]).transcript
    assert sample_context.ANSWER in transcript, transcript
    for tool in agent.tools:
        tool_call = {"tool": tool.name, "args": generate_valid_arguments(Random(0), tool.spec.parameters)}
        model_rules = [
            {"if_caller": "example", "call": [{"tool": "finish", "args": {"value": "sam@example.com"}}]},
            {"if_outcome": tool.name, "say": sample_context.ANSWER},
            {"if_caller": sample_context.QUESTION.removesuffix("?"), "call": [tool_call]},
        ]
        result = _simulate_session(agent, model_rules)
        assert result.runs, f"{tool.name} never ran: {result.transcript}"
        assert result.runs[0].ending in ("returned", "declined"), f"{tool.name}: {result.runs[0].text}"


def _simulate_session(agent, model_rules):
    """The caller asks a question, confirms any prompt, gives an email address and enters a card number."""
    scenario = {
        "caller": [
            {"at": 6000, "says": sample_context.QUESTION},
            {"at": 14_000, "says": "Yes."},
            {"at": 18_000, "says": "It's sam at example dot com."},
        ],
        "keys": [{"at": 20_000, "press": "4242424242424242"}],
        "model": model_rules,
    }
    result = simulate(msgspec.convert(scenario, Scenario), agent, userdata=SimpleNamespace(pin=_PIN)).check()
    _assert_no_errors(result.events)
    return result


def _assert_no_errors(session_events):
    errors = [event for event in session_events if isinstance(event, events.ErrorOccurred)]
    assert not errors, errors
