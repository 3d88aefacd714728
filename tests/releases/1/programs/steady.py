"""Hiding the values that may differ from run to run. Their fields must still be there."""

# Sentences for people, which may be reworded.
PROSE = {"explanation", "description", "detail", "title", "last_error"}
# What is drawn at random or read from the clock when something new is made.
FRESH = {"id", "case", "at", "created_at", "raised_at", "timestamp"}


def steady(value, hidden=frozenset()):
    """A JSON value, with "<text>" for each string that is prose or has a name in `hidden`."""
    if isinstance(value, list):
        return [steady(item, hidden) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: "<text>" if isinstance(item, str) and key in PROSE | hidden else steady(item, hidden)
        for key, item in value.items()
    }
