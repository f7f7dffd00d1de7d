"""Loads an agent and its providers from a Python file."""

import inspect
import itertools
import sys
import traceback
from annotationlib import Format, get_annotations
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path
from types import ModuleType
from typing import Any

from cueline.agent import Agent
from cueline.tools.signature import get_parameters

_PROVIDER_NAMES = ("stt", "llm", "tts", "vad", "turn_model")
_module_counter = itertools.count(1)


class AgentFileError(Exception):
    """An agent file cannot be used. The message is one line with the path and the cause."""


class AgentFile:
    """A Python file that exports an `Agent`, or a factory that builds one for each session.

    The export is named `agent`, unless it is the only `Agent` or function annotated to return one.

    Args:
        path: The file to execute. Defaults to the clinic example.

    Raises:
        AgentFileError: The file cannot be read, raises an exception, or has no unambiguous export.
    """

    def __init__(self, path: Path | None = None) -> None:
        self._path = path or Path(str(files("cueline.examples") / "clinic.py"))
        with self._add_error_context():
            module = _execute_module(self._path)
        self._agent_or_factory = _find_agent_export(module, self._path)
        self.providers: dict[str, Any] = {
            name: getattr(module, name) for name in _PROVIDER_NAMES if _defines_provider(module, name)
        }
        """The provider arguments of `Session` that the file defines."""

    async def build_agent(self, **available_arguments: object) -> Agent:
        """Return the agent. A factory is passed those of `available_arguments` that it has parameters for.

        Raises:
            AgentFileError: The factory raised an exception, or the result is not an `Agent`.
        """
        with self._add_error_context():
            agent = self._agent_or_factory
            if callable(agent):
                parameters = get_parameters(agent)
                arguments = {name: value for name, value in available_arguments.items() if name in parameters}
                agent = agent(**arguments)
            if inspect.isawaitable(agent):
                agent = await agent
        if not isinstance(agent, Agent):
            raise AgentFileError(f"{self._path}: `agent` gives {type(agent).__name__}, not an Agent")
        return agent

    async def build_warmup_agent(self, *argument_names: str) -> Agent:
        """Return an agent with which to warm up the providers before the first session.

        This is the file's agent, or an empty one if the factory accepts any of `argument_names`, whose values
        exist only during a session.

        Raises:
            AgentFileError: The factory has a required parameter that is not in `argument_names`.
        """
        parameters = get_parameters(self._agent_or_factory) if callable(self._agent_or_factory) else {}
        for name, parameter in parameters.items():
            is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            is_required = parameter.default is parameter.empty and not is_variadic
            if is_required and name not in argument_names:
                names_text = " and ".join(f"`{argument_name}`" for argument_name in argument_names)
                raise AgentFileError(
                    f"{self._path}: its factory needs `{name}`, but this command gives {names_text}"
                )
        if parameters.keys() & argument_names:
            return Agent()
        return await self.build_agent()

    @contextmanager
    def _add_error_context(self) -> Iterator[None]:
        """Convert an exception from the file's code to an `AgentFileError` with the path and line number."""
        try:
            yield
        except AgentFileError:
            raise
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            line_numbers = [frame.lineno for frame in frames if frame.filename == str(self._path)]
            location = f"{self._path}, line {line_numbers[-1]}" if line_numbers else self._path
            one_line_message = " ".join(str(error).split())
            raise AgentFileError(f"{location}: {type(error).__name__}: {one_line_message}") from error


def _defines_provider(module: ModuleType, name: str) -> bool:
    """An imported module is not a provider, as in `from livekit.agents import llm`."""
    return not isinstance(getattr(module, name, None), ModuleType | None)


def _execute_module(path: Path) -> ModuleType:
    try:
        source = path.read_bytes()
    except OSError as error:
        raise AgentFileError(f"{path}: {error.strerror}") from error
    module = ModuleType(f"cueline_agent_{next(_module_counter)}")
    module.__file__ = str(path.resolve())
    sys.modules[module.__name__] = module  # dataclasses and string annotations resolve names through this
    directory = str(path.resolve().parent)
    if directory not in sys.path:
        sys.path.append(directory)  # lets the file import modules from its own directory
    exec(compile(source, str(path), "exec"), vars(module))
    return module


def _find_agent_export(module: ModuleType, path: Path) -> object:
    if hasattr(module, "agent"):
        return module.agent
    # Keyed by identity, so that one object with two names counts once.
    candidates = {id(value): value for value in vars(module).values() if _is_agent_or_factory(value, module)}
    if len(candidates) != 1:
        raise AgentFileError(f"{path}: name its Agent, or the async function that builds one, `agent`")
    return next(iter(candidates.values()))


def _is_agent_or_factory(value: object, module: ModuleType) -> bool:
    if inspect.isfunction(value) and value.__module__ == module.__name__:
        return get_annotations(value, format=Format.FORWARDREF).get("return") in (Agent, "Agent")
    return isinstance(value, Agent)
