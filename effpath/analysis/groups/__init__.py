"""Comparing groups of samples by the units that they use."""
