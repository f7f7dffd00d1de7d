"""Example agents. See examples/README.md."""
