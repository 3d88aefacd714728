"""API keys and browser sign-ins."""
