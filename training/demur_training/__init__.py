"""The offline package."""
