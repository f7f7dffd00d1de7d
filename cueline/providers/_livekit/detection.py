"""Recognizes LiveKit objects without importing LiveKit."""


def is_livekit_object(candidate: object) -> bool:
    """Return whether `candidate` is an instance of a class from `livekit.agents`, or of a subclass."""
    return inherits_from_module(candidate, "livekit.agents.")


def inherits_from_module(instance: object, module_prefix: str) -> bool:
    """Return whether the class of `instance`, or a base class, is in a module that has `module_prefix`."""
    return any(base.__module__.startswith(module_prefix) for base in type(instance).__mro__)
