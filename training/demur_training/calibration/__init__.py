"""Fitting policies to labelled images."""
