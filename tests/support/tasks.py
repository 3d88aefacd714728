"""Real but tiny bundles of the other tasks, which need no training.

The mask bundle calls a pixel a cell where it is bright, and is unsure where it is mid grey. The
number bundle gives ten times an image's redness, and is the less sure the bluer the image is.
"""

import io

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

from demur.bundles.manifest import HEAD, TRUNK, NoiseSite
from demur.core.assessment import Guarantee, Target
from demur.core.policy import Intervals
from demur.images import Preprocessing
from demur.tasks import TASKS
from demur_training.writing import add_policies, write_bundle
from tests.support.toy import picture, toy_policy

MASK_CLASSES = ("background", "cell")
UNITS = 16
node = helper.make_node


def square_mask(size=(48, 40)):
    """The mask that `square` should get."""
    width, height = size
    mask = np.zeros((height, width), np.uint8)
    mask[8 : height // 4 * 2, 8 : width // 4 * 2] = 1
    return mask


def square(grey, size=(48, 40), kind="PNG"):
    buffer = io.BytesIO()
    Image.fromarray(square_mask(size) * np.uint8(grey)).convert("RGB").save(buffer, kind)
    return buffer.getvalue()


SURE_MASK, UNSURE_MASK = square(255), square(135)
SURE_NUMBER, UNSURE_NUMBER = picture((204, 0, 0)), picture((102, 0, 255))


def graph(nodes, inputs, outputs, **constants):
    def described(shapes):
        return [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", *shape])
            for name, shape in shapes.items()
        ]

    tensors = [numpy_helper.from_array(np.float32(v), name) for name, v in constants.items()]
    whole = helper.make_graph(nodes, "toy", described(inputs), described(outputs), tensors)
    opset = [helper.make_opsetid("", 18)]
    return helper.make_model(whole, opset_imports=opset, ir_version=10).SerializeToString()


FINDINGS = ("rust", "moss", "crack")
FEATURES = [
    node("GlobalAveragePool", ["pixels"], ["pooled"]),
    node("Flatten", ["pooled"], ["features"]),
]


def _bundle(folder, trunk, head, mask_shape, threshold, policies, policy_fields, **fields):
    folder.mkdir(parents=True)
    site = NoiseSite(
        input="mask", target="units", distribution="bernoulli", rate=0.1, shape=mask_shape
    )
    usual = {"noise": [site], "samples": 20, "seed": 0, "feature_groups": [3]}
    bundle = write_bundle(folder, {TRUNK: trunk, HEAD: head}, **usual | fields)
    form = TASKS[fields["task"]]
    if policies is None:
        policy = toy_policy(
            score=form.usual_score,
            thresholds=dict.fromkeys(form.scores, threshold),
            guarantee=Guarantee(confidence=0.95, targets=(Target(kind="error", max=0.1),)),
            **policy_fields,
        )
        policies = {"risk-10": policy}
    return add_policies(bundle, policies) if policies else bundle


def mask_bundle(folder, policies=None, tile=256, margin=32, stride=1, reach=1, **form):
    """It answers on a grid `stride` times coarser, from a square of `reach` pixels a side."""
    window = {"kernel_shape": [reach] * 2, "pads": [reach // 2] * 4}
    trunk = graph(
        [
            *FEATURES,
            node("AveragePool", ["pixels"], ["blurred"], **window),
            node(
                "AveragePool",
                ["blurred"],
                ["small"],
                kernel_shape=[stride] * 2,
                strides=[stride] * 2,
            ),
            node("Conv", ["small", "spread", "centre"], ["hidden"]),
        ],
        {"pixels": (3, "height", "width")},
        {"hidden": (UNITS, "rows", "columns"), "features": (3,)},
        spread=np.full((UNITS, 3, 1, 1), 1 / 3),
        centre=np.full(UNITS, -0.5),
    )
    head = graph(
        [node("Mul", ["hidden", "mask"], ["kept"]), node("Conv", ["kept", "weights"], ["logits"])],
        {"hidden": (UNITS, "rows", "columns"), "mask": (UNITS, 1, 1)},
        {"logits": (2, "rows", "columns")},
        weights=np.repeat([[-10 / UNITS], [10 / UNITS]], UNITS, axis=1)[..., None, None],
    )
    preprocessing = Preprocessing(width=tile, height=tile, tile_margin=margin, **form)
    return _bundle(
        *(folder, trunk, head, (UNITS, 1, 1), 0.1, policies, {}),
        task="segmentation",
        classes=MASK_CLASSES,
        error_limit=0.8,
        preprocessing=preprocessing,
    )


def number_bundle(folder, policies=None):
    spread, weights = np.zeros((3, UNITS)), np.zeros((UNITS, 2))
    spread[0, ::2] = spread[2, 1::2] = 1
    weights[::2, 0], weights[1::2, 1] = 20 / UNITS, 12 / UNITS
    trunk = graph(
        [*FEATURES, node("MatMul", ["features", "spread"], ["hidden"])],
        {"pixels": (3, 8, 8)},
        {"hidden": (UNITS,), "features": (3,)},
        spread=spread,
    )
    head = graph(
        [
            node("Mul", ["hidden", "mask"], ["kept"]),
            node("Gemm", ["kept", "weights", "bias"], ["logits"]),
        ],
        {"hidden": (UNITS,), "mask": (UNITS,)},
        {"logits": (2,)},
        weights=weights,
        bias=[0, -3],
    )
    intervals = {"intervals": Intervals(coverage=0.9, deviations=1.6)}
    return _bundle(
        *(folder, trunk, head, (UNITS,), 2.0, policies, intervals),
        task="regression",
        classes=(),
        error_limit=1.0,
        preprocessing=Preprocessing(width=8, height=8),
    )


def findings_bundle(folder, policies=None, classes=FINDINGS, cuts=()):
    """Finding k is there if colour channel k % 3 is bright, and in doubt if it is half bright."""
    count = len(classes)
    spread = np.zeros((3, UNITS * count))
    for number in range(count):
        spread[number % 3, number * UNITS : (number + 1) * UNITS] = 1
    trunk = graph(
        [*FEATURES, node("Gemm", ["features", "spread", "centre"], ["hidden"])],
        {"pixels": (3, 8, 8)},
        {"hidden": (UNITS * count,), "features": (3,)},
        spread=spread,
        centre=np.full(UNITS * count, -0.5),
    )
    head = graph(
        [
            node("Mul", ["hidden", "mask"], ["kept"]),
            node("MatMul", ["kept", "weights"], ["logits"]),
        ],
        {"hidden": (UNITS * count,), "mask": (UNITS * count,)},
        {"logits": (count,)},
        weights=np.repeat(np.eye(count), UNITS, axis=0) * 16 / UNITS,
    )
    return _bundle(
        *(folder, trunk, head, (UNITS * count,), 0.2, policies, {}),
        task="multilabel",
        classes=classes,
        task_settings={"cuts": list(cuts)} if cuts else {},
        preprocessing=Preprocessing(width=8, height=8),
    )
