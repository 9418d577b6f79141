"""This package parses and matches tool calls for the `tool_call` reward."""
