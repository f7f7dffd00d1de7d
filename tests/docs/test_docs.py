"""Checks that every sample in the manual runs, and that every link and source path exists.

A page's samples run in order, in a temporary directory. It contains `examples/`, the files that the manual
assumes the reader has (`project_files/`), and each sample that the page says to save "as `NAME`".
"""

import asyncio
import json
import os
import re
import shutil
import socket
import sys
from pathlib import Path

import pytest

from cueline import Settings, events
from cueline.providers.energy import EnergyVAD
from cueline.simulator import run_virtual, simulate
from cueline.simulator.checker import _CHECKS_BY_GUARANTEE
from tests.docs.pages import (
    MANUAL_PAGES,
    find_broken_links,
    find_missing_source_paths,
    read_prose,
    read_samples,
)
from tests.docs.python_samples import SampleInterpreter
from tests.docs.shell_samples import run_shell_sample
from tests.support.paths import REPOSITORY_ROOT

CREDENTIAL_VARIABLES = ("CARTESIA_API_KEY", "DEEPGRAM_API_KEY", "OPENAI_API_KEY", "CUELINE_TOKEN")
DOCS_DIRECTORY = REPOSITORY_ROOT / "docs"
LINKED_PAGES = [*MANUAL_PAGES, REPOSITORY_ROOT / "CHANGELOG.md"]

FAILING_TOOL_SAMPLE = """
from cueline import tool
@tool
async def book(day: str) -> str:
    "Book a visit."
    return day.weekday()
"""
FAILING_TTS_SAMPLE = """
class FailingTTS:
    async def synthesize(self, text):
        yield self.missing
"""


def parametrize_pages(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(REPOSITORY_ROOT)))


@pytest.fixture
def project_directory(tmp_path, monkeypatch):
    """Create the reader's project, and make it the working directory."""
    directory = tmp_path / "project"
    shutil.copytree(Path(__file__).with_name("project_files"), directory)
    shutil.copytree(REPOSITORY_ROOT / "examples", directory / "examples")
    (directory / "tests").symlink_to(REPOSITORY_ROOT / "tests")
    monkeypatch.chdir(directory)
    monkeypatch.syspath_prepend(directory)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.delenv("CLINIC_DB", raising=False)
    for variable in CREDENTIAL_VARIABLES:
        monkeypatch.setenv(variable, "a-dummy-credential-for-tests")
    yield directory
    for module_path in directory.glob("*.py"):
        sys.modules.pop(module_path.stem, None)


@pytest.fixture
def network_attempts(monkeypatch):
    """Block name resolution and connections, and record the arguments of each attempt."""
    attempts = []

    def reject_attempt(*args, **_):
        attempts.append(args)
        raise OSError("a sample must not use the network")

    monkeypatch.setattr(socket, "getaddrinfo", reject_attempt)
    monkeypatch.setattr(socket.socket, "connect", reject_attempt)
    return attempts


@pytest.fixture
def run_page(project_directory, network_attempts, monkeypatch):
    """Return a function that runs all samples of a page."""
    # The caller's speech is a tone, which Silero would classify as noise.
    monkeypatch.setattr("cueline.providers.silero.SileroVAD", EnergyVAD)
    monkeypatch.setattr(asyncio, "run", run_virtual)

    def run_samples(page):
        interpreter = SampleInterpreter(monkeypatch)
        for sample in read_samples(page):
            try:
                run_sample(sample, interpreter)
                assert not network_attempts, "the sample tried to use the network"
            except BaseException as error:
                error.add_note(f"in the sample at {sample}")
                raise

    return run_samples


def run_sample(sample, interpreter):
    sample_path = Path(sample.file_name or "sample")
    sample_path.parent.mkdir(parents=True, exist_ok=True)
    sample_path.write_text(sample.code)
    match sample.language:
        case "python":
            interpreter.run_sample(sample)
        case "toml":
            simulate(sample_path).check()
        case "sh":
            run_shell_sample(sample)
        case "json":
            json.loads(sample.code)
        case language:
            assert language == "text", (
                f"the language must be python, toml, sh, json or text, not {language!r}"
            )


@parametrize_pages([page for page in MANUAL_PAGES if read_samples(page)])
def test_samples_run(page, run_page):
    run_page(page)


@parametrize_pages(MANUAL_PAGES)
def test_all_samples_are_in_fenced_code_blocks(page):
    assert re.findall(r"```.*|\n\n {4}.*|<pre.*", read_prose(page)) == []


@parametrize_pages(LINKED_PAGES)
def test_links_resolve(page):
    assert find_broken_links(page) == []


@parametrize_pages(LINKED_PAGES)
def test_source_paths_exist(page):
    assert find_missing_source_paths(page) == []


def test_readme_links_to_every_page():
    readme = (REPOSITORY_ROOT / "README.md").read_text()
    assert [page.name for page in DOCS_DIRECTORY.glob("*.md") if f"(docs/{page.name})" not in readme] == []
    assert "(CONTRIBUTING.md)" in readme


def test_every_checked_guarantee_has_a_section_with_an_example():
    sections = (DOCS_DIRECTORY / "guarantees.md").read_text().split("\n### ")[1:]
    documented_names = {section.partition("\n")[0].lower() for section in sections if "```toml" in section}
    assert documented_names == _CHECKS_BY_GUARANTEE.keys()


def test_every_setting_and_event_is_documented():
    reference = read_prose(DOCS_DIRECTORY / "sessions.md") + (DOCS_DIRECTORY / "phone.md").read_text()
    names = [*Settings.__struct_fields__, *events.__all__]
    assert [name for name in names if not re.search(rf"\b{name}\b", reference)] == []


@pytest.mark.parametrize(
    ("language", "code", "expected_error"),
    [
        ("python", "def unused(x):\n    return clinic", "never defines.*clinic"),
        ("python", "def test_it():\n    assert 0, 'it was run'", "it was run"),
        ("python", FAILING_TOOL_SAMPLE, "book: .*weekday"),
        ("python", FAILING_TTS_SAMPLE, "ErrorOccurred"),
        ("toml", "caller = [{ at = 0, says = 'Hi.' }]\nexpect.heard_once = ['zebra']", "zebra"),
        ("sh", "cueline serve agent.py --no-such-option", "rejects"),
        ("sh", "cueline call IN.wav [--no-such-option]", "rejects"),
        ("sh", "cueline simulate missing.toml", "missing.toml"),
        ("sh", "make test && make missing", "no target missing"),
        ("sh", "make test MISSING=1 > out.txt", "no variable MISSING"),
        ("sh", 'pip install ".[server,missing]"', "unknown extras.*missing"),
        ("sh", "export NO_SUCH_KEY=1", "no source file reads NO_SUCH_KEY"),
        ("", "print(1)", "the language must be"),
    ],
)
def test_invalid_sample_is_detected(language, code, expected_error, run_page, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"# Page\n\n```{language}\n{code}\n```\n")
    with pytest.raises(AssertionError, match=expected_error):
        run_page(page)


def test_broken_link_is_detected(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `b`'s c\n\n[1](#a-bs-c) [2](page.md#d) [3](gone.md) [4](https://example.com) `[5](x)`"
    )
    assert find_broken_links(page) == ["page.md#d", "gone.md"]


def test_missing_source_path_is_detected(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("`tests/docs/`, `pytest tests/missing.py`, `bench/missing/` and tests/prose.py")
    assert find_missing_source_paths(page) == ["tests/missing.py", "bench/missing/"]
