"""HTTP code that the OpenAI-compatible providers share."""
