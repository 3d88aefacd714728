"""Importing a network that gives a number."""
