"""The ``effpath`` command."""
