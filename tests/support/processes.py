"""What Linux says about the processes that a test has started."""

import re
from contextlib import suppress
from pathlib import Path


def _status(process, field):
    return re.search(rf"{field}:\s+(\w+)", Path(f"/proc/{process}/status").read_text())[1]


def children_of(parent):
    children = []
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # It has ended meanwhile.
            if int(_status(folder.name, "PPid")) == parent:
                children.append(int(folder.name))
    return children


def workers_of(server):
    """Its children, but for the one in which Python's multiprocessing tracks resources."""
    workers = set()
    for child in children_of(server):
        with suppress(OSError):
            if b"spawn_main" in Path(f"/proc/{child}/cmdline").read_bytes():
                workers.add(child)
    return workers


def is_running(process):
    try:
        return _status(process, "State") != "Z"
    except OSError:
        return False


def peak_megabytes(process):
    return int(_status(process, "VmHWM")) * 1_024 / 1e6
