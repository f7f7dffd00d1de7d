"""Validators that yield what each vendor rejects, or silently changes, in the body of a chat request."""

import itertools
import json
import re

SIGNATURE = "c2lnbmVk"
_VALID_GEMINI_SIGNATURES = (SIGNATURE, "skip_thought_signature_validator")


def validate_openai(body):
    yield from _validate_common(body)
    if any("extra_content" in tool_call for tool_call in _get_tool_calls(body["messages"])):
        yield "another vendor's data"


def validate_anthropic(body):
    yield from validate_openai(body)
    yield from _validate_alternation(body["messages"])
    tool_call_ids = [tool_call["id"] for tool_call in _get_tool_calls(body["messages"])]
    if len(set(tool_call_ids)) < len(tool_call_ids) or not all(
        re.fullmatch(r"[a-zA-Z0-9_-]+", tool_call_id) for tool_call_id in tool_call_ids
    ):
        yield "tool_use ids must be plain and unique"
    if tool_call_ids and not body.get("tools"):
        yield "calls need tools"


def validate_gemini(body):
    messages = body["messages"]
    yield from _validate_common(body)
    yield from _validate_alternation(messages)
    user_indexes = [index for index, message in enumerate(messages) if message["role"] == "user"]
    turn_start_index = max(user_indexes, default=0)
    for index, message in enumerate(messages):
        if tool_calls := message.get("tool_calls"):
            if _get_result_ids(messages, index) != [tool_call["id"] for tool_call in tool_calls]:
                yield "responses must be in the order of their calls"
            signature = tool_calls[0].get("extra_content", {}).get("google", {}).get("thought_signature")
            if index > turn_start_index and signature not in _VALID_GEMINI_SIGNATURES:
                yield "function call is missing a thought_signature"
    if any(set(tool_call.get("extra_content", ())) - {"google"} for tool_call in _get_tool_calls(messages)):
        yield "another vendor's data"
    if re.search(r'"additionalProperties": (true|false)|"properties": \{\}', json.dumps(body.get("tools"))):
        yield "a schema outside the subset"


def _validate_common(body):
    messages = body["messages"]
    if "tool_choice" in body and not body.get("tools"):
        yield "tool_choice needs tools"
    for index, message in enumerate(messages):
        tool_call_ids = sorted(tool_call["id"] for tool_call in message.get("tool_calls", ()))
        result_ids = sorted(_get_result_ids(messages, index))
        if message["role"] != "tool" and tool_call_ids != result_ids:
            yield "each call needs one output right after its batch"
    for tool_call in _get_tool_calls(messages):
        if not re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", tool_call["function"]["name"]):
            yield "a malformed name"
        if not isinstance(json.loads(tool_call["function"]["arguments"]), dict):
            yield "arguments must be an object"


def _validate_alternation(messages):
    roles = [message["role"] for message in messages]
    if "system" in roles[1:]:
        yield "a later system message is hoisted"
    roles = [role for role in roles if role != "system"]
    if roles[:1] != ["user"]:
        yield "the first turn must be the user's"
    if roles[-1:] == ["assistant"]:
        yield "the last turn must not be the assistant's"
    if any(role == next_role and role != "tool" for role, next_role in itertools.pairwise(roles)):
        yield "roles must alternate"
    if any(map(_is_empty, messages)):
        yield "empty content"


def _is_empty(message):
    if "content" in message:
        return not message["content"].strip()
    return "tool_calls" not in message


def _get_tool_calls(messages):
    return [tool_call for message in messages for tool_call in message.get("tool_calls", ())]


def _get_result_ids(messages, index):
    """Return the tool call ids of the results that directly follow `messages[index]`."""
    results = itertools.takewhile(lambda message: message["role"] == "tool", messages[index + 1 :])
    return [result["tool_call_id"] for result in results]
