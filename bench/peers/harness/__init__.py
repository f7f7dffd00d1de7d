"""The scripted user and providers that every runtime is measured with.

The harness runs in each peer's own environment, so it imports only the standard library.
"""
