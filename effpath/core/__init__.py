"""What every other package shares: errors, nested structures, fingerprints and the variants of the method."""
