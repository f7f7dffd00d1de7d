"""One module for each guarantee."""
