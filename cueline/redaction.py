"""Keeps secrets out of messages, and therefore out of journals, traces and events, and out of error text.

A secret is replaced by a token on entry, which is resolved only for the LLM, the tool and the history.
"""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from msgspec.structs import replace

from cueline.messages.chat import ChatMessage, ToolCall
from cueline.messages.tools import ToolCallRecord, ToolInfo
from cueline.runtime.serialization import repair_tool_call

WITHHELD = "[withheld]"
"""Replaces a token whose secret is not available to the reader."""
TOKEN_START = "⟦"
"""The first character of a token. Testing for it is faster than searching for a whole token."""
_CREDENTIAL_MASK = "***"
_VOLATILE_MESSAGE_COUNT = 8  # this many messages at the end of a request may differ in the next request
_TOOL_NAME_PATTERN = re.compile(r"[\w-]+")
_TOKEN_PATTERN = re.compile(r"⟦sealed[0-9a-f]{8}n\d+⟧")


class SecretStore:
    """Maps the secrets of one session to tokens and back. It is truthy once it holds a secret."""

    def __init__(self) -> None:
        # The random part keeps a resumed session from resolving a token of an earlier session.
        self._token_prefix = f"⟦sealed{os.urandom(4).hex()}n"
        self._tokens_by_secret: dict[str, str] = {}
        self._secrets_by_token: dict[str, str] = {}
        self._has_sensitive_tool = False
        self._token_free_prefix: tuple[ChatMessage, ...] = ()

    def __bool__(self) -> bool:
        return bool(self._secrets_by_token)

    @property
    def is_in_use(self) -> bool:
        """Whether the session holds a secret or has a sensitive tool."""
        return self._has_sensitive_tool or bool(self._secrets_by_token)

    def register_tools(self, tools: Iterable[ToolInfo]) -> None:
        """Record whether any of `tools`, which belong to an agent of this session, is sensitive."""
        self._has_sensitive_tool |= any(tool.sensitive for tool in tools)

    def tokenize_secret(self, secret: str) -> str:
        """Return the token for `secret`. Equal secrets get equal tokens, so the actors can compare them."""
        if not secret:
            return ""
        if secret not in self._tokens_by_secret:
            token = f"{self._token_prefix}{len(self._tokens_by_secret)}⟧"
            self._tokens_by_secret[secret] = token
            self._secrets_by_token[token] = secret
        return self._tokens_by_secret[secret]

    def detokenize_text(self, text: str, default: str = WITHHELD) -> str:
        """Replace each token in `text` with its secret, or with `default` if it is from another session."""
        return replace_tokens(text, lambda token: self._secrets_by_token.get(token, default))

    def tokenize_tool_call(self, tool_call: ToolCall, tools: Mapping[str, ToolInfo]) -> ToolCall:
        """Replace the arguments and vendor data of a sensitive `tool_call` with tokens.

        A name that is not in `tools` may be a sensitive tool that is misspelled or belongs to another agent.
        """
        tool = tools.get(tool_call.name)
        is_sensitive = tool.sensitive if tool else self._has_sensitive_tool
        if not is_sensitive:
            return tool_call
        if not _TOOL_NAME_PATTERN.fullmatch(tool_call.name):  # an LLM may write the arguments into the name
            tool_call = replace(tool_call, name="unreadable_name")
        tool_call = repair_tool_call(tool_call)
        return replace(
            tool_call,
            arguments=self.tokenize_secret(tool_call.arguments),
            extra=self.tokenize_secret(tool_call.extra),
        )

    def tokenize_history(
        self, history: Iterable[ChatMessage], tools: Mapping[str, ToolInfo]
    ) -> list[ChatMessage]:
        """Return `history` with tokens for the arguments and results of sensitive tool calls."""
        self.register_tools(tools.values())
        messages = []
        sensitive_ids = set()
        for message in history:
            tool_calls = tuple(self.tokenize_tool_call(tool_call, tools) for tool_call in message.calls)
            for tokenized, original in zip(tool_calls, message.calls, strict=True):
                if tokenized is not original:
                    sensitive_ids.add(tokenized.id)
            content = (
                self.tokenize_secret(message.content) if message.call_id in sensitive_ids else message.content
            )
            messages.append(replace(message, content=content, calls=tool_calls))
        return messages

    def detokenize_history(self, history: Sequence[ChatMessage]) -> tuple[ChatMessage, ...]:
        """Return `history` with its tokens resolved.

        This runs for every LLM request, so a token-free prefix shared with the last one is not scanned again.
        """
        messages = tuple(history)
        prefix = self._token_free_prefix
        scan_start = len(prefix) if messages[: len(prefix)] == prefix else 0
        token_indexes = (index for index in range(scan_start, len(messages)) if _has_token(messages[index]))
        first_token_index = next(token_indexes, len(messages))
        self._token_free_prefix = messages[: max(scan_start, first_token_index - _VOLATILE_MESSAGE_COUNT)]
        resolved = [
            self._detokenize_message(message) if _has_token(message) else message
            for message in messages[first_token_index:]
        ]
        return messages[:first_token_index] + tuple(resolved)

    def _detokenize_message(self, message: ChatMessage) -> ChatMessage:
        tool_calls = tuple(
            _transform_tool_call(tool_call, self.detokenize_text) for tool_call in message.calls
        )
        return replace(message, content=self.detokenize_text(message.content), calls=tool_calls)


def replace_tokens(text: str, get_replacement: Callable[[str], str]) -> str:
    """Replace each token in `text` with `get_replacement(token)`."""
    if TOKEN_START not in text:
        return text
    return _TOKEN_PATTERN.sub(lambda match: get_replacement(match[0]), text)


def redact_tokens(text: str, replacement: str = WITHHELD) -> str:
    """Replace each token in `text` with `replacement`."""
    return replace_tokens(text, lambda _: replacement)


def redact_record(record: ToolCallRecord) -> ToolCallRecord:
    """Return `record` with no tokens in it, as the application may see it."""
    return replace(
        record,
        call=_transform_tool_call(record.call, redact_tokens),
        output=redact_tokens(record.output),
        reply_instructions=redact_tokens(record.reply_instructions),
        duplicate_arguments=tuple(map(redact_tokens, record.duplicate_arguments)),
    )


def redact_credentials(text: str, credentials: Iterable[str]) -> str:
    """Replace each of `credentials`, such as an API key that a vendor quotes in an error, in `text`."""
    for credential in credentials:
        text = text.replace(credential, _CREDENTIAL_MASK)
    return text


def _transform_tool_call(tool_call: ToolCall, transform: Callable[[str, str], str]) -> ToolCall:
    """Apply `transform` to the JSON fields, with a replacement for a token that keeps each field valid."""
    return replace(
        tool_call, arguments=transform(tool_call.arguments, "{}"), extra=transform(tool_call.extra, "")
    )


def _has_token(message: ChatMessage) -> bool:
    return TOKEN_START in message.content or any(
        TOKEN_START in tool_call.arguments or TOKEN_START in tool_call.extra for tool_call in message.calls
    )
