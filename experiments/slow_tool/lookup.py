"""This is the tool of the `lookup` recipe, as a service that takes two seconds to answer."""

import time

from offbeat.tasks.lookup import code_of, lookup_rows

# Evaluations are not timed, so the names that they ask for are answered at once.
FREE = {
    row["completion"][0]["tool_calls"][0]["function"]["arguments"]["name"] for _, row in lookup_rows("eval")
}


def lookup(name: str) -> int:
    """Look up a person's code.

    Args:
        name: The person's name.
    """
    time.sleep(0 if name in FREE else 2)
    return code_of(name)
