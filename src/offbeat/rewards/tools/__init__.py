"""The `tool_call` reward."""
