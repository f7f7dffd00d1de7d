"""The TurnDetector and its policies."""
