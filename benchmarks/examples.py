"""Run the manual's two worked examples from their own code blocks.

python -m benchmarks.examples clinic PNEUMONIA_NPZ WORK
python -m benchmarks.examples line MAGNETIC_TILES WORK

It lays the data out in WORK, and waits for Enter while you review in a browser.
"""

import csv
import os
import random
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from threading import Thread

import numpy as np
from pydicom import Dataset
from pydicom.uid import DigitalXRayImageStorageForPresentation, generate_uid

PAGE = Path(__file__).parents[1] / "docs" / "examples.md"
# What a command that keeps running prints once it is ready.
READY = {"demur serve": "http://", "demur watch": "Watching"}
NEW_STUDIES = 60
NEW_PARTS = 14


def write_dicom(path: Path, pixels: np.ndarray, patient: str, study: str) -> None:
    image = Dataset()
    image.SOPClassUID, image.Modality = DigitalXRayImageStorageForPresentation, "DX"
    image.PatientID, image.PatientName, image.StudyInstanceUID = patient, "Made^Up", study
    image.set_pixel_data(pixels.astype(np.uint16) * 16, "MONOCHROME2", 12)
    path.parent.mkdir(exist_ok=True)
    image.save_as(path, enforce_file_format=True)


def lay_out_clinic(source: Path, work: Path) -> None:
    """The set names no patient, so each study is made up of one or two X-rays of one class."""
    data, chance, studies = np.load(source), random.Random(0), []
    splits = ("train", "val", "test")
    images = np.concatenate([data[f"{split}_images"] for split in splits])
    labels = np.concatenate([data[f"{split}_labels"] for split in splits]).ravel()
    for number, label in enumerate(("normal", "pneumonia")):
        left = list(images[labels == number])
        chance.shuffle(left)
        while left:
            size = min(chance.choice((1, 1, 2)), len(left))
            studies.append((label, [left.pop() for _ in range(size)]))
    chance.shuffle(studies)
    rows = ["path,label,patient,study"]
    for number, (label, views) in enumerate(studies):
        folder, study = "today" if number < NEW_STUDIES else "archive", generate_uid()
        for view, pixels in enumerate(views, start=1):
            path = f"{folder}/{number:04}-{view}.dcm"
            write_dicom(work / path, pixels, f"P-{number}", study)
            if folder == "archive":
                rows.append(f"{path},{label},P-{number},A{number}")
    (work / "xrays.csv").write_text("\n".join(rows))


def lay_out_line(source: Path, work: Path) -> None:
    """Each tile gets its first two exposures."""
    tiles = defaultdict(list)
    with (source / "labels.csv").open() as table:
        for row in sorted(csv.DictReader(table), key=lambda row: row["exposure"]):
            tiles[row["tile"], row["label"]].append(row["path"])
    chosen = random.Random(0).sample(sorted(tiles), 120)
    for number, (tile, label) in enumerate(chosen):
        folder = work / ("today" if number < NEW_PARTS else f"parts/{label}") / tile
        folder.mkdir(parents=True)
        for view, path in enumerate(tiles[tile, label][:2], start=1):
            shutil.copy(source / path, folder / f"{view}.jpg")


@contextmanager
def running(script: str, ready: str) -> Iterator[None]:
    with subprocess.Popen(
        ["bash", "-ec", script], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        assert process.stdout
        try:
            for line in process.stdout:
                print(line, end="")
                if ready in line:
                    break
            else:
                sys.exit("It stopped before it was ready.")
            Thread(target=sys.stdout.writelines, args=[process.stdout], daemon=True).start()
            yield
        finally:
            process.terminate()


def follow(example: str) -> None:
    section = PAGE.read_text().split(f"## A {example}\n")[1].split("\n## ")[0]
    steps = re.findall(r"```(sh|python)\n(.*?)```|\*\*(Review)", section, re.DOTALL)
    with ExitStack() as stack:
        for language, script, review in steps:
            print(script, flush=True)
            ready = next((text for name, text in READY.items() if name in script), None)
            if review:
                input("Review the cases as the page says, and press Enter. ")
            elif ready:
                stack.enter_context(running(script, ready))
            else:
                program = ["bash", "-ec"] if language == "sh" else [sys.executable, "-c"]
                subprocess.run([*program, script], check=True)


if __name__ == "__main__":
    example, source, work = sys.argv[1], *(Path(path).resolve() for path in sys.argv[2:])
    work.mkdir(parents=True)
    {"clinic": lay_out_clinic, "line": lay_out_line}[example](source, work)
    os.chdir(work)
    os.environ["DEMUR_DATA_DIR"] = str(work / "data")
    follow(example)
