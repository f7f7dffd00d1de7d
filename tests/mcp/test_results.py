import pytest
from mcp import Client, types
from mcp.server import MCPServer

from cueline.mcp import MCPTools
from cueline.mcp.results import format_result
from tests.mcp.support import invoke_on_new_loop, load_tools


@pytest.mark.parametrize(
    ("content", "structured_content", "expected_text"),
    [
        ([], {"a": 1}, '{"a":1}'),
        (['{\n"a": 1}'], {"a": 1}, '{"a":1}'),
        (["Found one."], {"a": 1}, 'Found one.\n{"a":1}'),
        (["x" * 150], None, "x" * 100 + "\n[Cut off: 50 more characters are not shown.]"),
        (
            [{"type": "image", "data": "AAAA", "mimeType": "image/png"}],
            None,
            "[Content that cannot be shown: image/png]",
        ),
        ([{"type": "resource", "resource": {"uri": "a:b", "text": "Hi"}}], None, "Hi"),
        (
            [{"type": "resource", "resource": {"uri": "a:b", "blob": "AAAA"}}],
            None,
            "[A file that cannot be shown: a:b]",
        ),
        ([{"type": "resource_link", "name": "map", "uri": "a:b"}], None, "[A link to map: a:b]"),
    ],
)
def test_result_is_formatted_and_truncated(content, structured_content, expected_text):
    blocks = [{"type": "text", "text": block} if isinstance(block, str) else block for block in content]
    assert (
        format_result(
            types.CallToolResult(content=blocks, structured_content=structured_content), max_chars=100
        )
        == expected_text
    )


def test_large_result_is_not_truncated_by_default():
    server = MCPServer("records")

    @server.tool()
    def get_record() -> str:
        """Get the record."""
        return "x" * 50_000

    assert invoke_on_new_loop(load_tools(MCPTools(lambda: Client(server)))["get_record"]) == "x" * 50_000
