"""The wrappers with which a `Session` adds timeouts, retries and fallbacks to its providers."""
