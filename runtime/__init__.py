"""Actors on the host event loop. Nothing in this package is specific to voice."""
