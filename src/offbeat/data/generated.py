"""This module draws rows from a generator of problems, which may be endless."""

import inspect
import itertools
import random
from collections.abc import Mapping
from typing import Any

import numpy as np

from offbeat.config.fields import shown
from offbeat.config.limits import MAX_MADE_PROBLEMS, refuse_over
from offbeat.config.plugins import FROM_PYTHON
from offbeat.config.sources import snapshot
from offbeat.errors import InputError, describe_error
from offbeat.usercode import load_plugin, users_code


def draw_rows(source: Any, count: int, seed: int, key: str) -> list[Any]:
    """Returns the first rows. The function gets `seed` if it takes one, and the global generators are seeded too."""
    if isinstance(source, str) and source.startswith(FROM_PYTHON):
        raise InputError(
            f"{key} was a generator in Python, which a run cannot store. Pass it again, from its start."
        )
    refuse_over(MAX_MADE_PROBLEMS, count, f"The number of problems to draw for {key}")
    function, seed = load_plugin(source, key), seed % 2**31
    states = random.getstate(), np.random.get_state()
    try:
        random.seed(seed)
        np.random.seed(seed)
        with users_code():
            rows = function(seed=seed) if "seed" in inspect.signature(function).parameters else function()
            drawn = list(map(snapshot, itertools.islice(rows, count)))
    except Exception as error:
        raise InputError(f"{key}: the generator raised {describe_error(error)}") from error
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
    for row in drawn:
        if not isinstance(row, Mapping):
            raise InputError(f"{key}: the generator gave {shown(row)}, but each row must be a dict.")
    return drawn
