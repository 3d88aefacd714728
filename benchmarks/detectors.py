"""How far an imported detector's boxes are from its library's own, and what a reply costs.

Usage: python -m benchmarks.detectors boxes|cost MODEL BUNDLE [IMAGE ...]

MODEL is the ONNX file of Ultralytics or the hf:NAME that BUNDLE was imported from. Without images,
it takes the photographs of hub_models.py. `boxes` needs the library, which for Ultralytics is no
dependency of Demur.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import ValueInfoProto

import demur
from benchmarks.hub_models import photographs
from benchmarks.speed.timing import cost, table, take_turns
from demur.bundles import TRUNK
from demur.runtime.session import open_session
from demur_training.graphs.builder import cut_model

PLAIN = "one plain pass in ONNX Runtime"


def library_of(name):
    """From a file to the library's (label, score, box) rows, and the score that it asks for."""
    if not name.startswith("hf:"):
        import ultralytics

        about = {each.key: each.value for each in onnx.load(name).metadata_props}
        is_transformer = about.get("head") == "RTDETRDecoder"
        model = ultralytics.RTDETR(name) if is_transformer else ultralytics.YOLO(name)

        def predict(file):
            # Unless it is told, it runs a graph that takes any size at 640 pixels.
            batch, size = [file] * int(about["batch"]), json.loads(about["imgsz"])
            result = model.predict(batch, imgsz=size, verbose=False)[0]
            return [(result.names[int(r[5])], r[4], r[:4]) for r in result.boxes.data.tolist()]

        return predict, 0.25

    import transformers

    processor = transformers.AutoImageProcessor.from_pretrained(name[3:], backend="pil")
    pipeline = transformers.pipeline("object-detection", name[3:], image_processor=processor)
    return lambda file: [
        (each["label"], each["score"], list(each["box"].values())) for each in pipeline(str(file))
    ], 0.5


def compare_boxes(name, model, files):
    """The pipeline of transformers cuts off fractions of a pixel, and not what leaves the image."""
    predict, least_score = library_of(name)
    distances, scores, of_other_findings, only_ours = [], [], 0, 0
    for file in files:
        reply, theirs = model.predict(file), predict(file)
        assert {box.label for box in reply.boxes} == set(reply.labels)
        unmatched = {box for box in reply.boxes if box.probability > least_score}
        for label, score, edges in theirs:
            if label not in reply.labels:
                of_other_findings += 1
                continue
            edges = np.clip(edges, 0, [reply.width, reply.height] * 2)
            apart = {b: np.abs(edges - b.box).max() for b in reply.boxes if b.label == label}
            nearest = min(apart, key=lambda box: (apart[box], abs(box.probability - score)))
            unmatched.discard(nearest)
            distances.append(apart[nearest])
            scores.append(abs(nearest.probability - score))
        only_ours += len(unmatched)
    print(
        f"{name}: {len(distances)} boxes in {len(files)} images, at most {max(distances):.3f} "
        f"pixels and {max(scores):.1e} in score apart. {only_ours} more only in Demur; "
        f"{of_other_findings} only in the library, of findings that Demur does not report."
    )


def compare_cost(name, model, files):
    if name.startswith("hf:"):
        from demur_training.make.importing.hub_detectors import ROWS

        trunk = onnx.load(model.bundle.folder / TRUNK)
        graph = cut_model(trunk, trunk.graph.node, trunk.graph.input, [ValueInfoProto(name=ROWS)])
    else:
        graph = onnx.load(name)
    session = open_session(graph.SerializeToString(), "cpu", None)
    uploads, entry = [file.read_bytes() for file in files], session.get_inputs()[0].name
    planes = [
        np.float32(model.read(each) / 255).transpose(2, 0, 1)[None].copy() for each in uploads
    ]
    contenders = {
        "demur": lambda _: [model.predict(upload) for upload in uploads],
        PLAIN: lambda _: [session.run(None, {entry: each}) for each in planes],
    }
    measure = f"{name}, T = {model.bundle.manifest.samples}, {len(files)} files' bytes to replies"
    print(table([cost(measure, take_turns(contenders, 9, seconds=0.4), *contenders)]))


def main(what, name, bundle, *images):
    with tempfile.TemporaryDirectory() as scratch:
        files = list(map(Path, images)) or photographs(Path(scratch))
        {"boxes": compare_boxes, "cost": compare_cost}[what](name, demur.load(bundle), files)


if __name__ == "__main__":
    main(*sys.argv[1:])
