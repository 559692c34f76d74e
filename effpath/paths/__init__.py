"""Paths as results: for one sample, for a class, compared, and as graphs."""
