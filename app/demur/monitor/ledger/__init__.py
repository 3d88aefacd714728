"""The one record of what was answered, with what chance of an audit, and what came of it.

Each answer has an entry. Running counts of the entries are kept beside them, so that no page has
to read them all, and so that the counts outlast them.
"""
