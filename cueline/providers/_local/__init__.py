"""Model storage and inference code that the local providers share."""
