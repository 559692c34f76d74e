"""``extract``: paths from a running model or from a recording."""
