"""The sources of draws. A draw is one of several answers that a model gives for an image."""
