"""The run folder: reading it, writing it, and its checkpoints. docs/runs.md describes the format."""

from offbeat.runs.run import Run

__all__ = ["Run"]
