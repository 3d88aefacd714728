"""Uploads to pixels, within the memory that the backlog has room for."""

from collections.abc import Sequence
from dataclasses import replace

from demur.api.backlog import Share
from demur.api.uploads import Upload
from demur.classifier import Classifier
from demur.errors import DemurError, ImageError, LimitError
from demur.images import Pixels, read_pixels
from demur.images.reader import identify

THUMBNAIL_BYTES = 2**15
THUMBNAIL_PIXELS = 128**2


def read_all(
    classifier: Classifier, uploads: Sequence[Upload], share: Share
) -> list[Pixels | DemurError]:
    """Blocks, so call it in a worker thread."""

    def read(upload: Upload) -> Pixels | DemurError:
        try:
            with share.decoding(classifier.limits) as limits:
                return read_pixels(upload.read(), classifier.bundle.manifest.preprocessing, limits)
        except (ImageError, LimitError) as error:
            return error.detached()

    return [read(upload) for upload in uploads]


def read_if_thumbnail(
    classifier: Classifier, uploads: Sequence[Upload]
) -> list[Pixels | DemurError] | None:
    """One tiny PNG or JPEG takes less time to decode than to hand to another thread."""
    form, limits = classifier.bundle.manifest.preprocessing, classifier.limits
    if len(uploads) != 1 or uploads[0].size > THUMBNAIL_BYTES:
        return None
    limits = replace(limits, megapixels=min(limits.megapixels, THUMBNAIL_PIXELS / 1e6))
    try:
        data = uploads[0].read()
        if identify(data) in ("PNG", "JPEG") and form.width * form.height <= THUMBNAIL_PIXELS:
            return [read_pixels(data, form, limits)]
    except (ImageError, LimitError):
        pass  # `read_all` takes it, or names the cause.
    return None
