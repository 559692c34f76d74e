"""A forward pass as plain data, the same whether it is live or read from a file."""

from effpath.trace.graph import Step, Trace, Value

__all__ = ["Step", "Trace", "Value"]
