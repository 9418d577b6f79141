"""This package compares runs in statistics, figures and an HTML report, without importing torch."""
