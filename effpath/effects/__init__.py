"""Circuits: the effects of channels and heads from gradients, the edges between them, and patching."""
