"""Flagging adversarial inputs by their unusual paths."""
