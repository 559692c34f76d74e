"""The path-similarity report: ``findings`` measures, ``figures`` draws, ``page`` and ``tables`` lay out."""
