"""A detector's findings come from its best boxes, and the boxes are those of its library."""

import io
import json

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from PIL import ExifTags, Image, ImageOps
from scipy.special import expit

import demur
from demur.tasks.multilabel import UNKNOWN
from demur_training.tasks.multilabel.rescaling import Rescaling
from tests.support import data
from tests.support.detectors import NAMES, SIDE, STRIDE, spots, write_detector
from tests.support.hub_models import refusal, write_photographs

# Green outshines red in one cell. The second red and the blue are only just shown.
MARKS = [(0, 8, 4, 250), (0, 12, 4, 230), (0, 20, 12, 184), (1, 12, 4, 240), (2, 0, 12, 186)]


def imported(model, out, *flags):
    assert data.demur("import", model, "--out", out, *flags) is None
    return demur.load(out)


def overlap(a, b):
    shared = np.prod((np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])).clip(0))
    return shared / (np.prod(a[2:] - a[:2]) + np.prod(b[2:] - b[:2]) - shared)


def by_hand(file, pixels, top):
    """The (label, score, edges) above 0.25 for a picture with `top` rows of grey around it."""
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    padded = np.pad(pixels, ((top, top), (0, 0), (0, 0)), constant_values=114)
    batch = session.get_inputs()[0].shape[0]
    planes = np.float32([padded / 255] * (batch if isinstance(batch, int) else 1))
    rows = session.run(None, {"images": planes.transpose(0, 3, 1, 2)})[0][0]
    if rows.shape[1] == 6:
        kept = [(NAMES[int(row[5])], row[4], row[:4]) for row in rows]
    else:
        kept = []
        for row in sorted(rows.T, key=lambda row: -row[4:].max()):
            name, centre, half = NAMES[row[4:].argmax()], row[:2], row[2:4] / 2
            edges = np.r_[centre - half, centre + half]
            if all(other != name or overlap(edges, box) <= 0.7 for other, _, box in kept):
                kept.append((name, row[4:].max(), edges))
    limits = pixels.shape[1::-1] * 2
    return [(n, p, (box - [0, top, 0, top]).clip(0, limits)) for n, p, box in kept if p > 0.25]


def assert_same_boxes(found, expected, tolerance):
    assert [box.label for box in found] == [label for label, _, _ in expected]
    assert np.allclose([box.probability for box in found], [p for _, p, _ in expected], atol=1e-4)
    assert np.abs(np.array([b.box for b in found]) - [e for *_, e in expected]).max() <= tolerance


@pytest.mark.parametrize(
    ("form", "top"),
    [
        ({"opset": 11}, 8),
        ({"batch": 3, "opset": 20}, 8),
        ({"listed": True}, 8),
        ({"batch": "N", "side": "S"}, 0),
        ({"batch": "N", "side": "S", "listed": True}, 0),
    ],
)
def test_each_export_gives_the_boxes_that_its_rows_mean(tmp_path, form, top):
    """The upload is twice the model's size, and is stored on its side."""
    file, small = write_detector(tmp_path / "yolo.onnx", **form), spots((SIDE, 16), *MARKS)
    exif, upload = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = 6
    large = small.resize((2 * SIDE, 32), Image.Resampling.NEAREST)
    large.transpose(Image.Transpose.ROTATE_90).save(upload, "PNG", exif=exif)
    assert ImageOps.exif_transpose(Image.open(upload)).tobytes() == large.tobytes()

    model = imported(file, tmp_path / "out")
    reply, rows = model.predict(upload.getvalue()), by_hand(file, np.asarray(small), top)
    assert reply.labels == NAMES
    assert 0.25 < reply.probabilities["blue"] < 0.5
    assert (reply.task, reply.width, reply.height) == ("multilabel", 2 * SIDE, 32)
    assert_same_boxes(reply.boxes, [(n, p, 2 * box) for n, p, box in rows], 0.01)
    for name in NAMES:
        best = max(score for label, score, _ in rows if label == name)
        assert reply.probabilities[name] == pytest.approx(best, abs=1e-3)

    # In one batch, with other shapes, and one too slim for a head that lists 20 places.
    others = [spots((SIDE, 2)), spots((16, SIDE), (2, 4, 20, 255))]
    replies = model.assess([model.read(each) for each in (others[0], large, others[1])])
    assert [each.labels for each in replies[:2]] == [(), reply.labels]
    assert [each.boxes for each in replies[:2]] == [(), reply.boxes]
    assert [box.label for box in replies[2].boxes] == ["blue"]


def test_an_overlap_drops_the_weaker_box_only_within_a_class(tmp_path):
    model = imported(write_detector(tmp_path / "yolo.onnx"), tmp_path / "out")
    neighbours = [(0, 12, 8, 250), (0, 16, 8, 240), (1, 8, 8, 245)]
    boxes = model.predict(spots((SIDE, SIDE), *neighbours)).boxes
    assert [(b.label, b.box) for b in boxes] == [("red", (0, 4, 28, 16)), ("green", (0, 4, 24, 16))]


def test_a_finding_always_has_a_box(tmp_path):
    """With low cuts, a finding may be reported that its library would show no box for."""
    picture = spots((SIDE, SIDE), (2, 12, 8, 170), *((0, x, y, 255) for x, y in [(0, 0), (0, 28)]))
    for listed, expected in [(False, (0, 4, 28, 16)), (True, (0, 0, SIDE, SIDE))]:
        out, shown = tmp_path / str(listed), picture.copy()
        imported(write_detector(tmp_path / "yolo.onnx", listed), out)
        manifest = json.loads((out / "manifest.json").read_text())
        manifest["task_settings"] = {"cuts": [0.5, 0.5, 1e-4]}
        (out / "manifest.json").write_text(json.dumps(manifest))
        (out / "thresholds.json").unlink(missing_ok=True)
        if listed:  # Red fills its list.
            shown.paste((255, 0, 0), (0, 16, SIDE, SIDE))
        reply = demur.load(out).predict(shown)
        assert reply.labels == ("red", "blue")
        assert [box.box for box in reply.boxes if box.label == "blue"] == [expected]


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    """Red and green spots. The labels count fainter red ones than the detector does."""
    folder, rng, lines = tmp_path_factory.mktemp("spots"), np.random.default_rng(0), []
    for index in range(400):
        bright = rng.choice([100, 180, 250], 2)
        places = STRIDE * rng.integers([[0, 0], [4, 0]], [[4, 4], [8, 4]])
        marks = [(k, *places[k], bright[k]) for k in range(2)]
        spots((SIDE, 16 + 8 * (index % 3)), *marks, seed=index).save(folder / f"{index}.png")
        names = [name for name, found in zip(NAMES, bright > [150, 200], strict=False) if found]
        lines.append(f"{index}.png,{'|'.join(names) or 'no findings'}")
    (folder / "labels.csv").write_text("\n".join(["file,findings", *lines]))
    return folder / "labels.csv"


def test_labelled_images_give_it_draws_and_a_promise(labelled, tmp_path):
    file = write_detector(tmp_path / "yolo.onnx", batch="N", side="S")
    model = imported(file, tmp_path / "out", "--data", labelled, "--classes", "green,red")
    reply = model.predict(spots((SIDE, 24), (0, 8, 8, 180), (1, 16, 8, 180), (2, 4, 4, 255)))
    assert reply.classes == ("red", "green")
    assert reply.labels == ("red",)
    assert [box.label for box in reply.boxes] == ["red"]
    assert reply.boxes[0].probability == pytest.approx(expit(24 * 180 / 255 - 18), abs=1e-4)
    assert reply.samples == 100
    assert reply.uncertainty.mutual_information > 1e-4
    assert reply.novelty.value is not None
    assert reply.referral.guarantee is not None
    tuning = ("tune", tmp_path / "out", labelled, "--int8", "--out", tmp_path / "int8")
    assert "has no int8 form" in data.demur(*tuning)


def test_classes_that_the_labels_never_name_are_not_guessed_at(labelled, tmp_path):
    message = refusal(write_detector(tmp_path / "yolo.onnx"), tmp_path, "--data", labelled)
    assert "never names 1 of the detector's classes: blue" in message
    assert "--classes green,red" in message


@pytest.mark.parametrize(
    ("about", "flags", "words"),
    [
        ({"task": "segment"}, (), "a 'segment' model of Ultralytics"),
        ({"task": "pose"}, ("--task", "multilabel"), "a 'pose' model"),
        ({"task": "obb"}, ("--task", "segmentation"), "turned boxes"),
        ({"names": {0: "a", 1: "b"}}, (), "no form that Demur knows"),
        ({}, ("--task", "regression", "--tolerance", 1), "is a detector"),
        ({}, ("--classes", "red,gren"), "no class 'gren'"),
        ({}, ("--draws", "dropout"), "--draws dropout"),
        ({}, ("--draws", "laplace"), "needs labelled images"),
    ],
)
def test_what_cannot_be_imported_is_named(tmp_path, about, flags, words):
    assert words in refusal(write_detector(tmp_path / "yolo.onnx", **about), tmp_path, *flags)


def test_the_posterior_of_a_slope_and_an_offset_covers_the_truth():
    """Over many findings, the true logit lies within 1.96 deviations about 95% of the time."""
    rng, findings = np.random.default_rng(0), 300
    truth = rng.normal([1.3, -0.5], [0.3, 0.8], (findings, 2))
    logits = rng.normal(-1, 2, (200, findings))
    marks = (rng.random(logits.shape) < expit(logits * truth[:, 0] + truth[:, 1])).astype(np.int8)
    marks[rng.random(marks.shape) < 0.3] = UNKNOWN
    fitted, at = Rescaling.fit(logits, marks), np.array([1.5, 1])
    errors = (fitted.means - truth) @ at / np.sqrt(at @ fitted.covariances @ at)
    assert 0.92 < (np.abs(errors) < 1.96).mean() < 0.99


LABELS = {0: "N/A", 1: "cat", 2: "N/A", 3: "dog", 4: "cat"}
BACKBONE = {"embedding_size": 8, "hidden_sizes": [8], "depths": [1], "layer_type": "basic"}
LAYERS = {"encoder_layers": 0, "decoder_layers": 1, "num_queries": 6, "id2label": LABELS}
WIDTHS = {"d_model": 16, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "init_std": 0.4}


@pytest.mark.parametrize(
    ("family", "size"),
    [
        ("Detr", {"shortest_edge": 48, "longest_edge": 75}),
        ("ConditionalDetr", {"height": 40, "width": 56}),
    ],
)
def test_a_detector_of_transformers_gives_the_boxes_of_its_processor(tmp_path, family, size):
    """The first has a softmax, and the second a sigmoid for each class."""
    torch.manual_seed(1)
    backbone = transformers.ResNetConfig(**BACKBONE, out_features=["stage1"])
    config = getattr(transformers, f"{family}Config")(backbone_config=backbone, **LAYERS, **WIDTHS)
    own = getattr(transformers, f"{family}ForObjectDetection")(config).eval()
    torch.nn.init.normal_(own.class_labels_classifier.weight, std=1)
    processor = getattr(transformers, f"{family}ImageProcessorPil")(size=size)
    for part in (own, processor):
        part.save_pretrained(tmp_path / "saved")

    model, compared = imported(tmp_path / "saved", tmp_path / "out"), 0
    names = {1: "cat (1)", 3: "dog", 4: "cat (4)"}
    assert model.classes == tuple(names.values())
    for file in write_photographs(tmp_path):
        image, reply = Image.open(file), model.predict(file)
        with torch.no_grad():
            outputs = own(**processor(image, return_tensors="pt"))
        (read,) = processor.post_process_object_detection(outputs, 0.5, [image.size[::-1]])
        rows = zip(*(read[key].tolist() for key in ("labels", "scores", "boxes")), strict=True)
        expected = [(names[k], p, np.clip(e, 0, image.size * 2)) for k, p, e in rows if k in names]
        assert set(reply.labels) == {label for label, _, _ in expected}
        assert_same_boxes(reply.boxes, sorted(expected, key=lambda row: -row[1]), 0.1)
        compared += len(expected)
    assert compared >= 6
