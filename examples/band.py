"""Your own mask, in one function.

offbeat train algorithm="{name: reinforce, mask: examples/band.py:band, options: {width: 0.3}}" ...
"""


def band(ratio, advantage, width=0.2):
    """Keep the tokens whose log-ratio is within `width`: symmetric in log space, unlike `two-side`."""
    return ratio.log().abs() <= width
