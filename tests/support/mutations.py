"""Helpers that break a mechanism of the runtime through pytest's `monkeypatch`."""

import functools

from cueline.actors.tools import admission


def add_method_hook(monkeypatch, target_class, method_name, hook):
    """Call `hook` with the method's arguments before each call, and skip the method if it returns true."""
    original_method = getattr(target_class, method_name)

    @functools.wraps(original_method)  # an actor subscribes by the annotation of `receive`
    def call_with_hook(self, *args):
        return hook(self, *args) or original_method(self, *args)

    monkeypatch.setattr(target_class, method_name, call_with_hook)


def ignore_message_type(monkeypatch, actor_class, message_type):
    """Make `actor_class` drop each `message_type` that it receives."""
    add_method_hook(monkeypatch, actor_class, "receive", lambda _, message: isinstance(message, message_type))


def rewrite_sent_messages(monkeypatch, actor_class, message_type, rewrite):
    """Pass each `message_type` that `actor_class` sends through `rewrite`, which returns None to drop it."""
    initialize = actor_class.__init__

    def initialize_with_rewrite(self, dispatcher, *args):
        def send_rewritten(message):
            message = rewrite(message) if isinstance(message, message_type) else message
            if message is not None:
                send(message)

        send = dispatcher.create_sender(actor_class.__name__)
        with monkeypatch.context() as constructor_patch:
            constructor_patch.setattr(type(dispatcher), "create_sender", lambda *_: send_rewritten)
            initialize(self, dispatcher, *args)

    monkeypatch.setattr(actor_class, "__init__", initialize_with_rewrite)


def rewrite_result(monkeypatch, target, function_name, rewrite):
    """Replace the function's result with `rewrite(result, *args)`."""
    original_function = getattr(target, function_name)

    def call_and_rewrite(*args, **kwargs):
        return rewrite(original_function(*args, **kwargs), *args)

    monkeypatch.setattr(target, function_name, call_and_rewrite)


def disable_duplicate_detection(monkeypatch):
    """Make the ToolExecutor run duplicate tool calls, which violates `writes once`."""
    monkeypatch.setattr(admission, "find_suspects", lambda *_: [])
