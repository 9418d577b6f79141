"""Comparing runs: sweeps, statistics, figures and the report. Reporting needs no torch."""
