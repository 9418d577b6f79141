"""This package deals with the terminal: it makes text safe to print, and handles Ctrl-C."""
