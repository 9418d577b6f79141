"""This is the tool of the `lookup` recipe, as a service that takes two seconds to answer."""

import time

from offbeat.tasks.lookup import code_of


def lookup(name: str) -> int:
    """Look up a person's code.

    Args:
        name: The person's name.
    """
    time.sleep(2)
    return code_of(name)
