"""Compares Cueline with LiveKit Agents and Pipecat: `make bench`, or `python -m bench peers --help`."""
