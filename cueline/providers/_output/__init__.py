"""Filters for the text that an LLM generates."""
