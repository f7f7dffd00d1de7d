"""Runs the shell commands of a sample that are fast and offline, and validates the others' arguments."""

import argparse
import glob
import re
import runpy
import shlex
import tomllib
from pathlib import Path
from unittest.mock import patch

import pytest

from cueline import cli
from tests.support.paths import REPOSITORY_ROOT

_ASSIGNMENT_PATTERN = re.compile(r"(?P<name>[A-Z_]+)=.*")
_SYNOPSIS_PATTERN = re.compile(r"\[-|[A-Z]\.\.\.| [A-Z]+(\.\w+)?( |$)")
_OFFLINE_SUBCOMMANDS = ("simulate", "fuzz", "replay")
_FUZZ_SEED_COUNT = 3


class _ArgumentsAcceptedError(Exception):
    """Stops a program as soon as it has parsed its arguments."""


def run_shell_sample(sample):
    for command_line in sample.code.replace("\\\n", " ").splitlines():
        command = []
        for token in (*shlex.split(command_line, comments=True), "&&"):
            if token == "&&":
                _check_command(command)
                command = []
            else:
                command.append(token)


def _check_command(command):
    match command:
        case [] | ["export"]:
            pass
        case [*redirected_command, ">" | ">>", _]:
            _check_command(redirected_command)
        case ["export", first_assignment, *other_assignments]:
            _check_command([first_assignment])
            _check_command(["export", *other_assignments])
        case [first_token, *other_tokens] if assignment := _ASSIGNMENT_PATTERN.fullmatch(first_token):
            _check_environment_variable(assignment["name"])
            _check_command(other_tokens)
        case ["make", *arguments]:
            _check_make_arguments(arguments)
        case ["pip", "install", *requirements]:
            _check_extras(requirements)
        case ["cueline", *arguments]:
            _check_cueline_command(arguments)
        case ["python", "-m", module_name, *arguments]:
            _parse_arguments(module_name, arguments)
        case ["python" | "pytest", *arguments]:
            for path in re.findall(r"\S+\.py\b", " ".join(arguments)):
                assert Path(path).exists(), f"the file {path} does not exist"
        case _:
            pytest.fail(f"{__name__} has no check for the command `{shlex.join(command)}`")


def _check_environment_variable(name):
    source_paths = [*REPOSITORY_ROOT.glob("cueline/**/*.py"), *REPOSITORY_ROOT.glob("examples/**/*.py")]
    assert any(name in path.read_text() for path in source_paths), f"no source file reads {name}"


def _check_extras(requirements):
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
    for extra_list in re.findall(r"(?:\.|cueline)\[(.*?)\]", " ".join(requirements)):
        unknown_extras = set(extra_list.split(",")) - project["optional-dependencies"].keys()
        assert not unknown_extras, f"unknown extras: {sorted(unknown_extras)}"


def _check_make_arguments(arguments):
    makefile = (REPOSITORY_ROOT / "Makefile").read_text()
    for argument in arguments:
        if assignment := _ASSIGNMENT_PATTERN.fullmatch(argument):
            assert f"$({assignment['name']})" in makefile, (
                f"the Makefile has no variable {assignment['name']}"
            )
        else:
            assert re.search(rf"^{argument}:", makefile, re.MULTILINE), (
                f"the Makefile has no target {argument}"
            )


def _check_cueline_command(arguments):
    if _SYNOPSIS_PATTERN.search(" ".join(arguments)):
        # "1" is a valid value for every placeholder, such as FILE or N.
        _parse_arguments("cueline", [re.sub(r"^[A-Z]+$", "1", token.strip("[].")) for token in arguments])
        return
    _parse_arguments("cueline", arguments)
    for argument in arguments:
        if argument.startswith("examples/"):
            assert _expand_glob(argument), f"no file matches {argument}"
    subcommand = arguments[0]
    if subcommand not in _OFFLINE_SUBCOMMANDS:
        return
    expanded_arguments = []
    for argument in arguments:
        expanded_arguments += _expand_glob(argument) or [argument]
    if subcommand == "fuzz":
        expanded_arguments += ["--seeds", str(_FUZZ_SEED_COUNT)]
    with patch.object(cli, "start_logging"):  # Its log handler would outlive the test.
        assert cli.main(expanded_arguments) == 0, f"cueline {shlex.join(expanded_arguments)} failed"


def _expand_glob(pattern):
    return sorted(glob.glob(pattern))  # noqa: PTH207  # Path.glob accepts no absolute pattern.


def _parse_arguments(module_name, arguments):
    """Run the module `module_name` only until its own parser has accepted `arguments`."""
    original_parse_args = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser, *_):
        try:
            original_parse_args(parser, arguments)
        except SystemExit as exit_error:  # `--help` exits too, with status 0.
            assert not exit_error.code, f"{module_name} rejects {arguments}"  # noqa: PT017
        raise _ArgumentsAcceptedError

    with (
        patch.object(argparse.ArgumentParser, "parse_args", parse_and_stop),
        pytest.raises(_ArgumentsAcceptedError),
    ):
        runpy.run_module(module_name, run_name="__main__")
