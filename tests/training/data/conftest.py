import io
import itertools
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from demur_training.data import DataRequest, Split
from demur_training.tasks.reading import find_source


@pytest.fixture
def write(tmp_path):
    """Write files under `tmp_path`. A name without content gets a picture like no other."""
    seeds = itertools.count()

    def picture():
        buffer = io.BytesIO()
        pixels = np.random.default_rng(next(seeds)).integers(256, size=(8, 8, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(buffer, "PNG")
        return buffer.getvalue()

    def write(*parts):
        for part in parts:
            for name, content in (part if isinstance(part, dict) else dict.fromkeys(part)).items():
                (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
                content = picture() if content is None else content
                (tmp_path / name).write_bytes(
                    content.encode() if isinstance(content, str) else content
                )
        return tmp_path

    write.picture = picture
    return write


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Read paths under `tmp_path`, by default itself, with flags as keywords."""
    monkeypatch.chdir(tmp_path)
    return lambda *paths, **flags: find_source(DataRequest(paths or (".",), **flags))


@pytest.fixture
def labels():
    """Each image's class, by the stem of its name."""
    return lambda source: {
        Path(name).stem: source.classes[label]
        for name, label in zip(source.names, source.labels, strict=True)
    }


@pytest.fixture
def given():
    """How many images the data itself puts in each split."""
    return lambda source: Counter(Split(split).name.lower() for split in source.given_splits)
