"""Training a network. This needs the `train` extra."""
