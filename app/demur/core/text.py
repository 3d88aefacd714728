"""Users' text, in forms that both databases can hold."""

import re
from typing import Annotated

from pydantic import AfterValidator, StringConstraints

from demur.core.errors import OptionError

TAG_LENGTH = 200
NOTE_LENGTH = 4_000
FILE_NAME_LENGTH = 255
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")


def _storable(text: str) -> str:
    if _UNSTORABLE.search(text):
        raise ValueError("it holds a NUL character or half of a surrogate pair")
    return text


Storable = Annotated[str, AfterValidator(_storable)]
Tag = Annotated[str, StringConstraints(max_length=TAG_LENGTH), AfterValidator(_storable)]
Note = Annotated[str, StringConstraints(max_length=NOTE_LENGTH), AfterValidator(_storable)]


def checked_tag(text: object, what: str) -> str | None:
    """Check a reference or a group that no Pydantic model has validated. Empty text gives None."""
    if not isinstance(text, str) or len(text) > TAG_LENGTH or _UNSTORABLE.search(text):
        raise OptionError(
            f"A {what} must be text of {TAG_LENGTH} characters at most, with no NUL character.",
            code="invalid_request",
        )
    return text or None


def repaired(text: str) -> str:
    return _UNSTORABLE.sub("\ufffd", text)


def file_name(name: str | None) -> str | None:
    """The name in a form that can be stored. It is repaired, since refusing would lose an image."""
    return repaired(name)[-FILE_NAME_LENGTH:] if name else None
