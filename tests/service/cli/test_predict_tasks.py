"""`demur predict` and the clients, with masks and numbers."""

import asyncio
import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from demur import AsyncClient, Client, OptionError, load
from demur.core.policy import SIX_SCORES
from demur.images import decode_mask
from tests.support.data import demur
from tests.support.server import serving_forked
from tests.support.tasks import (
    SURE_MASK,
    SURE_NUMBER,
    UNSURE_MASK,
    UNSURE_NUMBER,
    mask_bundle,
    number_bundle,
    square,
    square_mask,
)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    mask_bundle(store / "cells")
    number_bundle(store / "sizes")
    return store


@pytest.fixture(scope="module")
def url(models):
    # So few pixels that a client has to split its batches.
    with serving_forked("--model-store", models, DEMUR_MAX_MEGAPIXELS="0.005") as server:
        yield server.url


@pytest.fixture(autouse=True)
def _pictures(tmp_path, models, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DEMUR_MODEL_STORE", str(models))
    files = {
        "cells/a.bmp": square(255, kind="BMP"),
        "cells/a.png": square(255, (64, 36)),
        "cells/inner/b.png": UNSURE_MASK,
        "sizes/sure.png": SURE_NUMBER,
        "sizes/unsure.png": UNSURE_NUMBER,
    }
    for name, content in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(content)


@pytest.mark.parametrize("remote", [False, True], ids=["locally", "by the service"])
def test_out_mirrors_the_folders_with_a_mask_and_six_maps_each(capsys, url, remote):
    where = ("--url", url) if remote else ()
    options = ("--model", "cells", "--out", "out", "--format", "jsonl", *where)
    assert demur("predict", "cells", *options) is None
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    masks = [line["pictures"]["mask"] for line in lines]
    assert masks == ["out/a_mask.png", "out/a-2_mask.png", "out/inner/b_mask.png"]
    for file, size in zip(masks, [(48, 40), (64, 36), (48, 40)], strict=True):
        assert (np.asarray(Image.open(file)) == square_mask(size)).all()
    assert len(list(Path("out").rglob("*.png"))) == 3 * (2 + len(SIX_SCORES))
    last, score = lines[-1], "predictive_entropy"
    assert "mask" not in last
    shades = np.asarray(Image.open(last["pictures"][f"{score}_map"]))
    mean = shades.mean() / 255 * last["map_ranges"][score]
    assert mean == pytest.approx(last["uncertainty"][score], abs=0.002)


@pytest.mark.parametrize("remote", [False, True], ids=["locally", "by the service"])
def test_out_gives_any_model_a_heatmap(capsys, url, remote):
    where = ("--url", url) if remote else ()
    options = ("--model", "sizes", "--out", "out", "--format", "jsonl", *where)
    assert demur("predict", "cells/inner", *options) is None
    line = json.loads(capsys.readouterr().out)
    assert line["pictures"] == {"heatmap": "out/b_heatmap.png"}
    assert "heatmap" not in line
    heatmap = np.asarray(Image.open("out/b_heatmap.png"))
    assert heatmap[square_mask() == 1].mean() > 2 * heatmap[square_mask() == 0].mean()


@pytest.mark.parametrize(
    ("model", "out", "cause"),
    [
        ("cells", "sizes", "new or empty folder"),
        ("cells", "cells/out", "inside a folder of images"),
    ],
)
def test_out_is_refused_where_it_would_do_harm(model, out, cause):
    before = set(Path().rglob("*"))
    assert cause in demur("predict", "cells", "--model", model, "--out", out)
    assert set(Path().rglob("*")) == before


def test_tables_have_each_tasks_own_columns(capsys, models):
    def printed(model, form):
        assert "1 of" in demur("predict", model, "gone.png", "--model", model, "--format", form)
        return capsys.readouterr().out

    first, *_, failed = csv.DictReader(io.StringIO(printed("cells", "csv")))
    assert float(first["area_cell"]) == pytest.approx(square_mask().mean())
    assert (first["score"], first["refer"], failed["refer"]) == ("expected_loss", "FALSE", "")
    assert printed("cells", "table").splitlines()[1].split()[:3] == ["accept", "cell", "10.0%"]

    expected = load(models / "sizes").predict(SURE_NUMBER).prediction
    figures = pytest.approx([expected.value, *expected.interval], rel=1e-4)
    sure, unsure, _ = csv.DictReader(io.StringIO(printed("sizes", "csv")))
    assert [float(sure[key]) for key in ("prediction", "interval_low", "interval_high")] == figures
    assert unsure["reasons"] == "uncertain"
    assert [float(w) for w in printed("sizes", "table").splitlines()[1].split()[1:4]] == figures


def test_the_clients_return_each_tasks_own_reply(url):
    async def measure():
        async with AsyncClient(url) as client:
            return await client.task("sizes"), await client.predict(SURE_NUMBER, model="sizes")

    task, number = asyncio.run(measure())
    assert (task, number.prediction.value) == ("regression", pytest.approx(8, abs=0.5))
    with Client(url) as client:
        reply = client.predict(SURE_MASK, model="cells", include="mask")
        assert (decode_mask(reply.mask) == square_mask()).all()
        assert client.label(mask=reply.mask, id=reply.id).changed
        assert client.label(value=7, id=number.id).changed
        with pytest.raises(OptionError, match="cannot include 'mask'"):
            client.predict(SURE_NUMBER, model="sizes", include=["mask"])
