"""Every failure that Demur expects, each with a stable `code` and a one-line message."""


class DemurError(Exception):
    """Base of all expected failures. The message names the cause."""

    code = "error"

    def __init__(self, message: str, *, code: str | None = None) -> None:
        super().__init__(message)
        if code is not None:
            self.code = code

    def detached(self) -> "DemurError":
        """A copy to keep, without the traceback that would hold a file's bytes alive."""
        return type(self)(str(self), code=self.code)


class ImageError(DemurError):
    """The input is not a picture that can be read."""

    code = "unreadable_image"


class LimitError(DemurError):
    """The input is past a stated limit."""

    code = "limit_exceeded"


class NotFoundError(DemurError):
    """No model, policy or other resource has that name."""

    code = "not_found"


class OptionError(DemurError):
    """An argument or setting has a value that cannot be used."""

    code = "invalid_option"


class BundleError(DemurError):
    """A bundle is damaged, or cannot be served as it is."""

    code = "bundle_damaged"


class DeviceError(DemurError):
    """The requested device does not work."""

    code = "device_unavailable"


class ServiceError(DemurError):
    """A service could not be reached, or would not do what a client asked."""

    code = "service_error"


class DataError(DemurError):
    """Labelled data cannot be read, or cannot support what was asked of it."""

    code = "invalid_data"


class ExportError(DemurError):
    """A network cannot be turned into a bundle that matches it."""

    code = "export_failed"


class StorageError(DemurError):
    """The database cannot be read or written."""

    code = "storage_unavailable"


class ConflictError(DemurError):
    """Someone else has changed or taken the case."""

    code = "conflict"


class ForbiddenError(DemurError):
    """The caller is known, and may not do this."""

    code = "forbidden"
