"""Trying a challenger on the random sample of live traffic, and comparing it."""
