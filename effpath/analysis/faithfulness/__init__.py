"""Checking an explanation by really replacing its units, beside controls."""
