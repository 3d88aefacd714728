"""The several images of a study as one file to store, and as one picture to look at."""

import io
import math
import zipfile
from collections.abc import Sequence

from PIL import Image

from demur.images.reader import file_type

# Between two pictures, as a share of their longest side.
GAP = 0.02
# Above each, for the number and caption that the review page writes there.
HEADING = 0.08
# A larger sheet takes hundreds of megabytes, and some browsers refuse it.
LONGEST_SHEET = 8_192


def pack_study(files: Sequence[bytes]) -> bytes:
    """Return a ZIP file of the originals, named by their places in the study."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for number, file in enumerate(files, start=1):
            archive.writestr(zipfile.ZipInfo(f"{number:03}{file_type(file).suffix}"), file)
    return buffer.getvalue()


def files_in(stored: bytes, study_size: int) -> list[bytes]:
    """Return the images of a case. `study_size` is 0 for a single image, which is not packed."""
    if not study_size:
        return [stored]
    with zipfile.ZipFile(io.BytesIO(stored)) as archive:
        return [archive.read(name) for name in archive.namelist()]


def side_on_sheet(pictures: int, longest_side: int) -> int:
    """Return the most pixels a side that one of so many pictures can have on a sheet."""
    if pictures == 1:
        return longest_side
    return math.ceil(min(longest_side, LONGEST_SHEET) / _grid(pictures)[1])


def contact_sheet(pictures: Sequence[Image.Image], longest_side: int) -> Image.Image:
    """Return them in rows, each scaled to the same longest side.

    Their places depend only on their shapes, so a sheet of heatmaps fits over that of the images.
    """
    if len(pictures) == 1:
        return pictures[0]
    columns, rows = _grid(len(pictures))
    longest_side = min(longest_side, LONGEST_SHEET)
    # These are in units of a picture's longest side.
    width = max(each.width / max(each.size) for each in pictures) + GAP
    height = max(each.height / max(each.size) for each in pictures) + GAP + HEADING
    fitting = longest_side / max(columns * width, rows * height)
    unit = min(fitting, max(max(each.size) for each in pictures))

    modes = {each.mode for each in pictures}
    mode = modes.pop() if len(modes) == 1 else "RGB"
    sheet = Image.new(mode, (round(columns * width * unit), round(rows * height * unit)))
    for number, picture in enumerate(pictures):
        row, column = divmod(number, columns)
        across, down = (max(1, round(side * unit / max(picture.size))) for side in picture.size)
        left = round((column + 0.5) * width * unit - across / 2)
        top = round(((row + 0.5) * height + HEADING / 2) * unit - down / 2)
        sheet.paste(picture.resize((across, down), Image.Resampling.BICUBIC), (left, top))
    return sheet


def _grid(pictures: int) -> tuple[int, int]:
    columns = math.ceil(math.sqrt(pictures))
    return columns, math.ceil(pictures / columns)
