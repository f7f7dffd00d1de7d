"""The Speculator, the conversation history that it owns, and the LLM requests that it builds."""
