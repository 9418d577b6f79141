"""This package reads and writes run folders and their checkpoints. docs/runs.md describes the format."""

from offbeat.runs.run import Run
