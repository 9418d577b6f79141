"""Sweeps train every setting of a grid with every seed."""
