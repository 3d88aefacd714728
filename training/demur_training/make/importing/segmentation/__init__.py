"""Importing a network that gives a mask."""
