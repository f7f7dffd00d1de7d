"""Reconstructs a session from its record."""
