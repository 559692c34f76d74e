"""Users' models and data: ``load_model`` and ``load_data``."""
