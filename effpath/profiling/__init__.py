"""Class paths from a data set: streamed, resumable, and shared among processes."""
