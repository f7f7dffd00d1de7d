"""Transports. Import each from its own module."""
