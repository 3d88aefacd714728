"""How many distinct pictures pass for copies, and how many real copies are found.

python -m benchmarks.copies DATA...
"""

import hashlib
import io
import sys

import numpy as np
from PIL import Image

from demur.images import decode
from demur_training.data.copies import find_copies, sketches_of, thumbnail
from demur_training.data.splits import find_clusters
from demur_training.tasks.reading import open_source

IMAGES, COPIES = 20_000, 300


def saved(image, quality):
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality)
    return Image.open(buffer)


CHANGES = {
    "turned": lambda image: image,
    "JPEG 90": lambda image: saved(image, 90),
    "JPEG 75": lambda image: saved(image, 75),
    "JPEG 50": lambda image: saved(image, 50),
    "3/4 size": lambda image: image.resize([side * 3 // 4 for side in image.size]),
}


def clusters_of(thumbnails):
    pairs = find_copies(sketches_of(b"".join(thumbnails)), np.arange(len(thumbnails)))
    return find_clusters(np.arange(len(thumbnails), dtype=np.uint64), [""] * len(thumbnails), pairs)


for data in sys.argv[1:]:
    source = open_source(data)
    originals, distinct = [], {}
    for row in np.random.default_rng(0).permutation(len(source))[:IMAGES].tolist():
        image = decode(source.fetch(row)).picture(None).image
        digest = hashlib.sha256(image.tobytes()).digest()
        if digest not in distinct and len(originals) < COPIES:
            originals.append(image)
        distinct[digest] = thumbnail(image)
    thumbnails = list(distinct.values())
    merged = len(thumbnails) - len(set(clusters_of(thumbnails)))
    print(f"{data}: {merged} of {len(thumbnails):,} different pictures are merged with another")
    for name, change in CHANGES.items():
        turned = (image.transpose(index % 7) for index, image in enumerate(originals))
        clusters = clusters_of(thumbnails + [thumbnail(change(image)) for image in turned])
        found = np.mean(clusters[: len(originals)] == clusters[len(thumbnails) :])
        print(f"  {name}: {found:.1%} of {len(originals)} flipped or turned copies are found")
