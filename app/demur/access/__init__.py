"""API keys, the organisation's accounts, and browser sign-ins."""
