"""`--ignore-value`."""

from collections.abc import Iterable

from demur.core.errors import OptionError
from demur_training.data.names import folded
from demur_training.data.request import NO_COLUMN, DataRequest
from demur_training.data.segmentation.mask_files import read_value


def ignored_values(request: DataRequest, names: Iterable[tuple[int, str]]) -> set[int] | None:
    """The values that the flag gives, directly or by their `names`. None if it is not given."""
    if request.ignore_value is None:
        return None
    ignored, known = set(), list(names)
    for text in map(str.strip, request.ignore_value.split(",")):
        if (value := read_value(text)) is not None:
            ignored.add(value)
        elif called := [value for value, name in known if folded(name) == folded(text)]:
            ignored.update(called)
        elif text != NO_COLUMN:
            raise OptionError(
                f"--ignore-value: '{text}' is not a number, a colour such as '#ff8000', or a "
                "class that the data names."
            )
    return ignored
