"""Turning a table's bytes into text."""

import codecs
import math

from charset_normalizer import CharsetMatch, from_bytes

from demur.core.errors import DataError, OptionError

# In order of preference. A few class names are too little to tell more code pages apart: with
# Windows-1250 among them, French and Spanish files come out garbled.
ENCODINGS = ["utf_8", "utf_16", "utf_32", "utf_16_le", "utf_16_be", "cp1252", "cp1251"]


def decode_text(name: str, data: bytes, encoding: str | None) -> tuple[str, str]:
    """The text, and the usual name of its encoding. `encoding` is detected if it is None."""
    if encoding is None:
        # No threshold, since a table is no prose and often looks like noise to the library.
        matches = from_bytes(
            data, threshold=math.inf, cp_isolation=ENCODINGS, preemptive_behaviour=False
        )
        if not matches:
            raise DataError(f"{name} is not text in a usual encoding; name it with --encoding.")
        encoding = min(matches, key=_doubt).encoding
    try:
        text = data.decode(encoding)
    except LookupError as error:
        raise OptionError(f"--encoding: '{encoding}' is unknown; try windows-1250.") from error
    except UnicodeError as error:
        raise DataError(f"{name} is not {encoding} ({error}); check --encoding.") from error
    usual_name = codecs.lookup(encoding).name.replace("cp125", "windows-125")
    return text.lstrip("\ufeff").rstrip("\x1a\0"), usual_name


def _doubt(match: CharsetMatch) -> tuple[int, float, int]:
    """A byte-order mark, the zero bytes of UTF-16 and valid UTF-8 are no accidents."""
    rank = min(map(ENCODINGS.index, match.could_be_from_charset))
    start = match.raw[:200].rstrip(b"\0")
    fits_zeros = (10 * start.count(0) > len(start)) == match.encoding.startswith("utf_16")
    return [match.bom, fits_zeros and rank == 0, fits_zeros, True].index(True), match.chaos, rank
