"""Finding the pictures in a folder."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePath

CLUTTER = {"thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "@eadir", "icon\r", "dicomdir"}
# Any other file is tried as an image, since pictures often have a wrong ending or none.
DOCUMENT_ENDINGS = {
    *(".txt", ".md", ".csv", ".tsv", ".json", ".jsonl", ".xml", ".yaml", ".yml", ".html"),
    *(".pdf", ".xls", ".xlsx", ".docx", ".log", ".xmp", ".aae", ".py", ".ipynb"),
}
DOCUMENT_NAMES = {"readme", "license", "licence", "copying", "notice"}


def is_clutter(name: str) -> bool:
    """What file managers and archivers leave behind."""
    return name.startswith(".") or name.lower() in CLUTTER


def may_be_image(path: PurePath) -> bool:
    return not (
        any(map(is_clutter, path.parts))
        or path.suffix.lower() in DOCUMENT_ENDINGS
        or path.name.lower() in DOCUMENT_NAMES
    )


def walk_images(folder: Path, _above: frozenset[str] = frozenset()) -> Iterator[Path]:
    """In order of name, following links but not their loops. An unreadable folder is yielded."""
    real = os.path.realpath(folder)
    if real in _above:
        return
    try:
        # Names take a fraction of the memory of paths, which counts in a folder of millions.
        names = sorted(os.listdir(folder))  # noqa: PTH208
    except OSError:
        yield folder
        return
    for name in names:
        if is_clutter(name):
            continue
        entry = folder / name
        if entry.is_dir():
            yield from walk_images(entry, _above | {real})
        elif may_be_image(PurePath(name)):
            yield entry
