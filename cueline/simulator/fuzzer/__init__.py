"""Generates a scenario with many faults from each seed, runs it, and shrinks it if it fails."""
