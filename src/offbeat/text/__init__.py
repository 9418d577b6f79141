"""This package holds the text parsing that both the data readers and the rewards need."""
