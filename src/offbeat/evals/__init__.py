"""Evaluation: episodes that answer held-out problems, and the statistics of their scores."""
