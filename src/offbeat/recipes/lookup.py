"""This is the tool of the `lookup` recipe."""

from offbeat.tasks.lookup import code_of


def lookup(name: str) -> int:
    """Look up a person's code.

    Args:
        name: The person's name.
    """
    return code_of(name)
