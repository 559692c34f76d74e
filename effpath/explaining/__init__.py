"""``explain``: which passes of the model a page needs."""
