"""This package holds the built-in tasks. Each yields the rows of "train" or "eval", with their origins."""

from offbeat.tasks.arithmetic import arithmetic_rows
from offbeat.tasks.lookup import lookup_rows
from offbeat.tasks.reverse import reverse_rows
from offbeat.tasks.shapes import shapes_rows

TASKS = {
    "arithmetic": arithmetic_rows,
    "lookup": lookup_rows,
    "reverse": reverse_rows,
    "shapes": shapes_rows,
}
