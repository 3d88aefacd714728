"""Images with one number each."""
