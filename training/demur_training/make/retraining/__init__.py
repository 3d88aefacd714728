"""Making the next version of a model from its verdicts."""
