"""Measuring a bundle on labelled images, and reporting it."""
