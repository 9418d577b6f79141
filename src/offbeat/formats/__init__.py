"""This package defines what a run stores, apart from the records that it works with. docs/runs.md lists the files.

Only the newest version of a format is written. `upgrades.py` alone knows the earlier ones.
"""
