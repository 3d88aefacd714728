"""`demur init`: a bundle that knows only its classes, and so refers every image."""

from pathlib import Path

import numpy as np

from demur.bundles import MODEL_CARD, TRUNK, Bundle
from demur.cells import clean_text
from demur.core.errors import OptionError
from demur.core.files import write_atomically
from demur.core.policy import Policy
from demur.images import Preprocessing
from demur.runtime.draws.stored import ALL_DRAWS, PLAIN_DRAW
from demur.runtime.trunk import FEATURES, PIXELS
from demur_training.calibration.requests import USUAL_SCORE, risk_request
from demur_training.data.source import check_distinct
from demur_training.graphs.assembly import EMPTY_MODEL
from demur_training.graphs.builder import Builder, cut_model, float_tensor
from demur_training.make.retraining.origin import Origin
from demur_training.writing import add_policies, staging, write_bundle

UNTRAINED = "untrained"
SIDE = 64
CARD = """\
# An untrained model

It gives every class the same probability and refers every image. `demur retrain` trains its first
version from the verdicts.
"""


def write_untrained(out: Path, names: tuple[str, ...]) -> Bundle:
    classes = tuple(map(clean_text, names))
    if len(classes) < 2 or not all(classes):
        raise OptionError("--classes takes two or more names, such as cat,dog.")
    check_distinct(classes)
    policy = Policy(
        rule="risk",
        score=USUAL_SCORE,
        thresholds={USUAL_SCORE: None},
        guarantee=risk_request(0.02).guarantee,
        shortfall="The model is not trained yet. Answer some cases, and retrain it.",
    )
    with staging(out) as folder:
        bundle = write_bundle(
            folder,
            {TRUNK: _even_graph(len(classes))},
            classes=classes,
            preprocessing=Preprocessing(width=SIDE, height=SIDE, resize="pad"),
            draws="stored",
            method=UNTRAINED,
            noise=(),
            samples=1,
            seed=0,
            feature_groups=(3,),
        )
        add_policies(bundle, {"risk-2": policy})
        write_atomically(folder / MODEL_CARD, CARD)
        Origin(training={}).write(folder)
    return Bundle.open(out)


def _even_graph(classes: int) -> bytes:
    graph = Builder(UNTRAINED)
    graph.add("Flatten", graph.add("GlobalAveragePool", PIXELS), output=FEATURES)
    logits = graph.add("MatMul", FEATURES, graph.constant(np.zeros((3, classes))))
    draws = [graph.reshape(logits, -1, 1, classes, output=name) for name in (ALL_DRAWS, PLAIN_DRAW)]
    outputs = [float_tensor(name, "batch", 1, classes) for name in draws]
    model = cut_model(
        EMPTY_MODEL,
        graph.nodes,
        [float_tensor(PIXELS, "batch", 3, SIDE, SIDE)],
        [*outputs, float_tensor(FEATURES, "batch", 3)],
        graph.weights,
    )
    return bytes(model.SerializeToString())
