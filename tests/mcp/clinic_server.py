"""An MCP server for a clinic, built on the official SDK.

Usage: clinic_server.py BOOKING_LOG_PATH [PORT]. With PORT it serves HTTP, and otherwise stdio.
"""

import asyncio
import json
import os
import sys
from datetime import date
from pathlib import Path

from mcp import types
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError

READ_ONLY = types.ToolAnnotations(read_only_hint=True)


def create_server(booking_log_path: Path) -> MCPServer:
    server = MCPServer("clinic", log_level="CRITICAL")

    def log_booking(**entry):
        with booking_log_path.open("a") as file:
            print(json.dumps(entry), file=file)

    @server.tool(name="slots.list", annotations=READ_ONLY)
    def list_slots(day: str) -> list[str]:
        """List a day's open times."""
        if day == "Sunday":
            raise ToolError("we are closed")
        return ["9:00", "15:00"]

    @server.tool(annotations=READ_ONLY)
    def get_pid() -> int:
        return os.getpid()

    @server.tool()
    async def book(ctx: Context, day: str, seats: int = 1) -> str:
        """Book a visit."""
        if day == "Sunday":
            raise ToolError("that day is full")
        log_booking(day=day, seats=seats, key=ctx.request_context.meta["cueline/idempotency-key"])
        if day == "crash":
            raise KeyError(day)
        if day == "die":
            os._exit(1)
        if day == "slow":
            await ctx.report_progress(1, 2, "Asking the doctor")
            await asyncio.sleep(0.4)
        return "zebra"

    @server.tool()
    def remind(again: bool, on: date | None = None) -> str:
        return f"again={again}"

    return server


if __name__ == "__main__":
    clinic_server = create_server(Path(sys.argv[1]))
    if sys.argv[2:]:
        clinic_server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[2]))
    else:
        clinic_server.run()
