"""Connections to the official SDK's servers: over stdio, over HTTP on loopback, and in process."""

import asyncio
import gc
import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from mcp import Client, ConnectionClosedError

from cueline import ToolError
from cueline.mcp import MCPTools
from cueline.simulator.fakes import wait_until
from tests.mcp.support import invoke_on_new_loop, invoke_tool, is_running, load_tools

AGENT_FILE = """
from cueline import Agent
from cueline.mcp import MCPTools

clinic = MCPTools({command}, trusted=True)

async def agent():
    return Agent(tools=await clinic.load())
"""
SCENARIO = """
agent = "agent.py"
caller = [{at = 500, says = "Book me for Tuesday."}, {at = 8000, says = "And when do you close?"}]
model = [
    {if_caller = "close", if_outcome = "book", count = 2, say = "We close at six."},
    {if_caller = "close", call = [{tool = "book", args = {day = "Tuesday", seats = 1}}]},
    {if_outcome = "book", say = "You are booked."},
    {if_outcome = "slots_list", call = [{tool = "book", args = {day = "Tuesday"}}]},
    {if_caller = "book", call = [{tool = "slots_list", args = {day = "Tuesday"}}]},
]
expect = {runs = {book = 1}, heard_once = ["are booked", "close at six"]}
"""


def test_agent_file_runs_session_and_stops_server_at_exit(clinic, tmp_path):
    # The shell exits 0.3 s after its stdin closes, so it would still be running unless Cueline waited.
    command = ["sh", "-c", f'echo $$ > {tmp_path}/pid; "$@"; sleep 0.3', "sh", *map(str, clinic.command)]
    (tmp_path / "agent.py").write_text(AGENT_FILE.format(command=command))
    (tmp_path / "call.toml").write_text(SCENARIO)
    simulate_command = [sys.executable, "-m", "cueline", "simulate", "--json", tmp_path / "call.toml"]
    with (tmp_path / "errors").open("w") as stderr_file:
        process = subprocess.run(simulate_command, stdout=subprocess.PIPE, stderr=stderr_file, text=True)
    assert not is_running(int((tmp_path / "pid").read_text()))
    assert (process.returncode, (tmp_path / "errors").read_text()) == (0, "")
    tool_results = [
        message["content"] for message in json.loads(process.stdout)["history"] if message["role"] == "tool"
    ]
    assert tool_results[:2] == ['["9:00","15:00"]', "zebra"]
    assert tool_results[2].startswith("NOT run")
    assert clinic.get_logged_values("day") == ["Tuesday"]
    assert len(clinic.get_logged_values("key")[0]) == 36


def test_child_process_is_shared_restarted_and_stopped_with_its_tools(clinic):
    tools = load_tools(MCPTools(clinic.command, trusted=True))
    with ThreadPoolExecutor(4) as pool:
        (first_pid,) = set(pool.map(invoke_on_new_loop, [tools["get_pid"]] * 8))

    os.kill(int(first_pid), signal.SIGKILL)
    asyncio.run(wait_until(lambda: not is_running(int(first_pid))))
    assert invoke_on_new_loop(tools["book"], day="Monday") == "zebra"
    with pytest.raises(ConnectionClosedError):
        invoke_on_new_loop(tools["book"], day="die")
    last_pid = int(invoke_on_new_loop(tools["get_pid"]))
    assert clinic.get_logged_values("day") == ["Monday", "die"]

    assert is_running(last_pid)
    del tools
    gc.collect()
    asyncio.run(wait_until(lambda: not is_running(last_pid)))


def test_http_write_is_sent_at_most_once_and_fails_only_if_unsent(clinic, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as temporary_socket:
        port = temporary_socket.getsockname()[1]

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    def start_server():
        process = stack.enter_context(subprocess.Popen([*clinic.command, str(port)]))
        stack.callback(process.kill)
        asyncio.run(wait_until(is_listening))
        return process

    url = f"http://127.0.0.1:{port}/mcp"
    with ExitStack() as stack:
        server = start_server()
        book = load_tools(MCPTools(url))["book"]
        progress_messages = []
        legacy_book = load_tools(MCPTools(lambda: Client(url, mode="legacy")))["book"]
        assert invoke_on_new_loop(book, day="slow", progress=progress_messages.append) == "zebra"
        assert progress_messages == ["Asking the doctor (1 of 2)"]
        with pytest.raises(ConnectionClosedError):
            invoke_on_new_loop(book, day="die")
        server.wait()
        with pytest.raises(ToolError, match="nothing was done"):
            invoke_on_new_loop(book, day="Monday")
        start_server()
        assert (
            invoke_on_new_loop(book, day="Tuesday")
            == invoke_on_new_loop(legacy_book, day="Friday")
            == "zebra"
        )
    assert clinic.get_logged_values("day") == ["slow", "die", "Tuesday", "Friday"]


def test_borrowed_session_stays_open_and_closed_tools_send_nothing(clinic):
    async def run_test():
        async with clinic.create_client() as client:
            async with MCPTools(client.session, only=["book"]) as (book,):
                assert await invoke_tool(book, day="Monday") == "zebra"
            with pytest.raises(ToolError, match="nothing was done"):
                await invoke_tool(book, day="Tuesday")
            assert not (await client.call_tool("get_pid")).is_error

    asyncio.run(run_test())
    assert clinic.get_logged_values("day") == ["Monday"]


def test_unresponsive_server_times_out_and_is_stopped(tmp_path):
    async def run_test():
        command = f"sh -c 'echo $$ > {tmp_path}/pid; cat > /dev/null'"
        async with MCPTools(command, connect_seconds=0.3):
            pass

    with pytest.raises(ConnectionError, match=r"did not respond within 0\.3 s"):
        asyncio.run(run_test())
    assert not is_running(int((tmp_path / "pid").read_text()))
