"""Implementations of the provider protocols. Import each provider from its own module."""
