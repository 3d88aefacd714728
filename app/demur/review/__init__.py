"""The review queue: the cases that wait for a person, and their verdicts."""
