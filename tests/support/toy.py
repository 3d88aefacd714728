"""A real but tiny bundle that needs no training: it names the strongest colour channel.

A saturated colour is accepted, and a grey is referred.
"""

import io

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

from demur.bundles.manifest import HEAD, TRUNK, NoiseSite
from demur.core.assessment import Guarantee, Target
from demur.core.policy import Evidence, Policy
from demur.images import Preprocessing
from demur.tasks.classification import Classification
from demur_training.writing import add_policies, write_bundle

CLASSES = ("red", "green", "blue")
HIDDEN = 48
WEIGHTS = np.tile(np.eye(3, dtype=np.float32), (HIDDEN // 3, 1)) / 2


def picture(colour, kind="PNG", size=(24, 16)):
    buffer = io.BytesIO()
    Image.new("RGB", size, colour).save(buffer, kind)
    return buffer.getvalue()


SURE = picture((250, 10, 10))
UNSURE = picture((128, 126, 127))


def _graph(nodes, inputs, outputs, **constants):
    def described(shapes):
        return [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", *shape])
            for name, shape in shapes.items()
        ]

    tensors = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = helper.make_graph(nodes, "toy", described(inputs), described(outputs), tensors)
    opset = [helper.make_opsetid("", 18)]
    return helper.make_model(graph, opset_imports=opset, ir_version=10).SerializeToString()


def toy_policy(threshold=0.5, **fields):
    evidence = Evidence(
        images=1000,
        referred=200,
        wrongly_accepted=8,
        unit="image",
        score_edges=(0.01, 0.1, 0.5),
        score_counts=(400, 200, 200, 200),
    )
    usual = {
        "rule": "risk",
        "score": "predictive_entropy",
        "thresholds": dict.fromkeys(Classification.scores, 0.1) | {"predictive_entropy": threshold},
        "guarantee": Guarantee(confidence=0.95, targets=(Target(kind="error", max=0.02),)),
        "evidence": evidence,
    }
    return Policy(**usual | fields)


def toy_bundle(folder, classes=CLASSES, rate=0.3, weights=WEIGHTS, policies=None, with_map=False):
    """`policies={}` leaves it uncalibrated. A trunk's `map` is each pixel's strongest channel."""
    folder.mkdir(parents=True)
    node = helper.make_node
    further = (
        [
            node("Constant", [], ["channels"], value_ints=[1]),
            node("ReduceMax", ["pixels", "channels"], ["map"], keepdims=0),
        ]
        if with_map
        else []
    )
    trunk = _graph(
        [
            node("GlobalAveragePool", ["pixels"], ["pooled"]),
            node("Flatten", ["pooled"], ["features"]),
            node("MatMul", ["features", "spread"], ["hidden"]),
            *further,
        ],
        {"pixels": (3, 8, 8)},
        {"hidden": (HIDDEN,), "features": (3,)} | ({"map": (8, 8)} if with_map else {}),
        spread=2 * WEIGHTS.T,
    )
    head = _graph(
        [
            node("Mul", ["hidden", "mask"], ["kept"]),
            node("MatMul", ["kept", "weights"], ["logits"]),
        ],
        {"hidden": (HIDDEN,), "mask": (HIDDEN,)},
        {"logits": (weights.shape[1],)},
        weights=weights,
    )
    site = NoiseSite(
        input="mask", target="units", distribution="bernoulli", rate=rate, shape=(HIDDEN,)
    )
    bundle = write_bundle(
        folder,
        {TRUNK: trunk, HEAD: head},
        classes=classes,
        preprocessing=Preprocessing(width=8, height=8),
        noise=[site],
        samples=100,
        seed=0,
        feature_groups=[3],
    )
    if policies is None:
        policies = {"risk-2": toy_policy(), "mean": toy_policy(2.0, rule="mean", guarantee=None)}
    return add_policies(bundle, policies) if policies else bundle


def many_classes_bundle(folder, count=1_000):
    weights = np.random.default_rng(0).normal(size=(HIDDEN, count)).astype(np.float32)
    return toy_bundle(folder, [f"class {number}" for number in range(count)], weights=weights)
