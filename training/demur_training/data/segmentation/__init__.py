"""Images with masks, in the forms that users have them in."""
