from mcp.server import MCPServer

server = MCPServer("clinic")


@server.tool()
def free_slots(day: str) -> str:
    """List the free times on a day."""
    return "9 am and 3 pm"


@server.tool()
def book(day: str) -> str:
    """Book a visit."""
    return f"Booked for {day}."


server.run()
