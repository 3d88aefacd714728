"""Opening models, and keeping track of those that a service holds."""
