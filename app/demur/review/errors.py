"""Failures that only the review desk has."""

from demur.errors import DemurError


class StorageError(DemurError):
    """The database cannot be read or written."""

    code = "storage_unavailable"


class ConflictError(DemurError):
    """Someone else got there first."""

    code = "conflict"


class ForbiddenError(DemurError):
    """The caller is known, and may not do this."""

    code = "forbidden"
