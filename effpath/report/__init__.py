"""The path-similarity report: ``findings`` measures, ``figures`` draws, and ``page`` and ``tables`` lay out."""
