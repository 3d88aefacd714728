"""The routes that return pages for a browser."""
