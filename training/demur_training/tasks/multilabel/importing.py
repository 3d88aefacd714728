"""An imported network with a sigmoid for each finding: its logits, its draws, its last layer."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.special import expit, log_expit

from demur.bundles import Bundle
from demur.core.arrays import Floats
from demur.core.errors import OptionError
from demur.core.settings import Settings
from demur.tasks.multilabel import PRESENT, UNKNOWN, Marks, Multilabel
from demur_training.data import Dataset
from demur_training.data.dealing import SplitData
from demur_training.graphs import assembly
from demur_training.graphs.builder import Builder
from demur_training.graphs.class_names import choose_classes
from demur_training.graphs.importer import (
    Importer,
    LayerData,
    LayerFitter,
    Measured,
    describe_prior,
    measure_plain,
)
from demur_training.graphs.laplace import Curvature, Matrix, fit_prior
from demur_training.graphs.last_layer import LastLayer, find_last_layer
from demur_training.graphs.network import LOGITS, Network
from demur_training.graphs.onnx_output import Answer, Probed, add_logits, choose_scores
from demur_training.graphs.refitting import refit_layer
from demur_training.options import ImportOptions
from demur_training.tasks.multilabel.ranking import near_chance_advice
from demur_training.tasks.multilabel.rescaling import Rescaling


def read_sigmoids(
    probed: Probed,
    builder: Builder,
    options: ImportOptions,
    data_classes: Sequence[str] | None,
    notes: list[str],
) -> Answer:
    """Add the nodes that give (N, K) `LOGITS`, each of its own finding."""
    name = choose_scores(probed, len(options.classes or probed.classes or data_classes or ()))
    count = probed.floats[name].size // probed.images
    logits = add_logits(
        probed,
        name,
        lambda values: values.reshape(-1, 1),
        options.values,
        "for each finding",
        builder,
        notes,
        lone="its presence",
    )
    builder.add("Identity", builder.reshape(logits, -1, count), output=LOGITS)
    return Answer(
        (name,), choose_classes(count, probed.classes, options, data_classes, notes), (count,)
    )


class FindingImporter(Importer):
    model_kinds = ("onnx", "hub", "detector")
    problem_type = "multi_label_classification"
    read_output = staticmethod(read_sigmoids)

    def __init__(
        self, network: Network, options: ImportOptions, samples: int, *, has_data: bool
    ) -> None:
        super().__init__(network, options, samples, has_data=has_data)
        self.task = Multilabel(network.classes)
        self.layer = None if network.further_outputs else find_last_layer(network)
        if options.draws == "dropout" and not self.layer:
            raise OptionError("--draws dropout needs a linear last layer, and this model has none.")
        # Without one, each logit is the one input of a small layer that is added.
        self.method = self.choose_method(len(self.layer.weights) if self.layer else 1)

    @staticmethod
    def layer_fitter() -> LayerFitter:
        return fit_layer

    def error_of(self, logits: Matrix, dataset: Dataset, row: int) -> float:
        (marks,) = self.task.marks_of(dataset.truths(np.array([row])))
        return float((((logits > 0) != (marks == PRESENT)) & (marks != UNKNOWN)).any())

    def write(self, folder: Path, data: SplitData | None, settings: Settings) -> Bundle:
        assembler, layer = assembly.Assembler(self.network, self.layer), self.layer
        measured = measure_plain(assembler, data, settings) if data else None
        if measured:
            logits = np.concatenate([each.logits for each in measured])
            marks = self.task.marks_of(np.concatenate([each.labels for each in measured]))
            self.advise(near_chance_advice(self.task.classes, expit(logits), marks, self.suspect))
        if layer and self.method == "dropout":
            draws = assembly.dropout_draws(layer, self.samples)
        elif layer and measured and self.method == "laplace":
            curvature, prior = fit_posterior(*measured, self.task.marks_of(measured[1].labels))
            describe_prior(len(layer.weights), prior)
            draws = assembly.laplace_draws(curvature, prior, self.samples)
        elif measured and self.method == "laplace":
            rescaling = Rescaling.fit(measured[0].logits, self.task.marks_of(measured[0].labels))
            draws = rescaling.draws(self.samples)
        else:
            draws = assembly.no_draws(self.network.answer_shape)
            if self.network.cut:
                draws.task_settings = {"cuts": [self.network.cut] * len(self.network.classes)}
        return assembler.write(folder, draws, {}, self.options.seed)


def fit_posterior(fitting: Measured, validation: Measured, marks: Marks) -> tuple[Curvature, float]:
    """Each finding's weights get a Gaussian of their own. `marks` are those of `validation`."""
    chances = expit(fitting.logits.astype(np.float64))
    curvature = Curvature.of(fitting.layer_inputs, np.diag((chances * (1 - chances)).sum(axis=0)))
    prior = fit_prior(curvature, validation.layer_inputs, validation.logits, marks, _of_marks)
    return curvature, prior


def _of_marks(draws: Floats, marks: Marks) -> Floats:
    """The log probability of each known mark under each draw, as (images, draws, findings)."""
    signs = np.where(marks == PRESENT, 1, -1)[:, None]
    return np.asarray(log_expit(signs * draws) * (marks != UNKNOWN)[:, None])


def fit_layer(
    old: LastLayer, classes: tuple[str, ...], training: LayerData, validation: LayerData
) -> LastLayer:
    marks_of = Multilabel(classes).marks_of
    training, validation = ((inputs, marks_of(truths)) for inputs, truths in (training, validation))
    return refit_layer(old, len(classes), training, validation, _loss)


def _loss(logits: Floats, marks: Marks) -> tuple[float, Floats]:
    slopes = (expit(logits) - (marks == PRESENT)) * (marks != UNKNOWN)
    return -float(_of_marks(logits[:, None], marks).sum()), slopes
