"""``explain`` for a language model's prompts: from texts to paths, stand-ins, steering and tests."""
