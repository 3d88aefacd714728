"""The CPU time and memory of planning a large table: everything but decoding its images.

python -m benchmarks.planning FOLDER [ROWS...]

FOLDER is scratch space for as many empty files as there are rows. The table names them without
their folder or ending, which is the slow way, and has three images a patient.
"""

import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

from demur_training.data import DataRequest
from demur_training.data.copies import SKETCH_BYTES, find_copies, sketches_of, thumbnail
from demur_training.data.splits import find_clusters, make_splits
from demur_training.tasks.reading import find_source


def write(folder, rows):
    lines = ["image_id,diagnosis,patient_id,site\n"]
    for row in range(rows):
        place = folder / f"images/{row // 1_000:04}"
        if row % 1_000 == 0:
            place.mkdir(parents=True, exist_ok=True)
        (place / f"scan_{row:08}.png").touch()
        lines.append(f"scan_{row:08},class {row % 101},P{row // 3},site {row % 7}\n")
    (folder / "labels.csv").write_text("".join(lines))


def made_up_sketches(rows):
    """Smooth random pictures, one in ten of them a mirrored copy of another."""
    generator = np.random.default_rng(0)
    sketches = np.empty((rows, SKETCH_BYTES), np.uint8)
    for start in range(0, rows, 1_000):
        images = list(
            map(Image.fromarray, generator.integers(256, size=(900, 6, 6, 3), dtype="u1"))
        )
        images += [image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) for image in images[:100]]
        sketches[start : start + 1_000] = sketches_of(b"".join(map(thumbnail, images)))
    return sketches


def plan(folder):
    times = [time.process_time()]
    source = find_source(DataRequest((folder,)))
    times.append(time.process_time())
    sketches, rows = made_up_sketches(len(source)), np.arange(len(source))
    times.append(time.process_time())
    copies = find_copies(sketches, rows)
    times.append(time.process_time())
    fingerprints = rows.astype(np.uint64)
    clusters = find_clusters(fingerprints, source.groups, copies)
    make_splits(source.labels, fingerprints, clusters, source.given_splits, seed=0)
    reading, _, searching, splitting = np.diff([*times, time.process_time()])
    print(
        f"{len(source):>9,} rows: {reading + searching + splitting:5.1f} s (table and files "
        f"{reading:.1f}, copies {searching:.1f}, splits {splitting:.1f}), "
        f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:,.0f} MB"
    )


if sys.argv[1] == "--plan":
    plan(sys.argv[2])
else:
    for rows in sys.argv[2:] or ("100000", "1000000"):
        folder = Path(sys.argv[1]) / rows
        if not (folder / "labels.csv").exists():
            write(folder, int(rows))
        subprocess.run([sys.executable, "-m", "benchmarks.planning", "--plan", folder], check=True)
