"""Deciding which images go to a person."""
