"""This package turns messages into token ids and back: chat templates, thinking and tool calls."""
