"""The torch networks that all tasks share, and their export. This needs the `train` extra."""
