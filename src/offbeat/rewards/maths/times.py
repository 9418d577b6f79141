"""This module tells times of day from ratios, which are written alike."""

import math
import re

_TIME = re.compile(r"(\d\d?)(?: ?: ?([0-5]\d)(?::00)?)?(?: ?([ap])\.? ?m\.?)?", re.IGNORECASE)


def same_time(answer: str, gold: str) -> bool | None:
    """Compares times of day, or returns None if these may be other things. 13:00 is 1:00 pm, and 1:00 is either."""
    given, wanted = _TIME.fullmatch(answer), _TIME.fullmatch(gold)
    if wanted is None or not (wanted[2] or wanted[3]):
        return False if given and given[2] and given[2].startswith("0") else None
    if given is None or not (given[2] or given[3]):
        # A gold that is a ratio is in lowest terms, and has no leading zero.
        is_ratio = not wanted[3] and wanted[2][0] != "0" and math.gcd(int(wanted[1]), int(wanted[2])) == 1
        return None if is_ratio else False
    return int(given[2] or 0) == int(wanted[2] or 0) and bool(_hours(given, wanted) & _hours(wanted, given))


def _hours(time: re.Match[str], other: re.Match[str]) -> set[int]:
    hour = int(time[1])
    if time[3]:
        return {hour % 12 + 12 * (time[3].lower() == "p")}
    return {hour % 12, hour % 12 + 12} if other[3] and 1 <= hour <= 12 else {hour}
