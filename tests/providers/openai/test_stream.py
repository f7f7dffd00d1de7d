import json

from cueline import ToolCall
from cueline.providers._openai.stream import CompletionParser


def test_surrogate_pair_may_be_split_across_events():
    parser = CompletionParser()

    def parse_delta(**delta):
        return parser.parse_event(json.dumps({"choices": [{"delta": delta}]}))

    assert parse_delta(content="Hi \ud83d") == "Hi \ud83d"
    assert parse_delta(content="\ude00") == "\ude00"
    parse_delta(tool_calls=[{"function": {"name": "save", "arguments": '{"note": "\ud83d'}}])
    parse_delta(tool_calls=[{"function": {"arguments": '\ude00 \ud83d"}'}}])
    assert parser.finish(has_done_event=True) == [ToolCall("save", '{"note": "😀 \ufffd"}')]
