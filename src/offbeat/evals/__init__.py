"""This package answers held-out problems, and computes the statistics of their scores."""
