"""This package holds the text parsing that the data readers, the rewards and the episodes share."""
