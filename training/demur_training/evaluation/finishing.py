"""How training and importing end: with the usual policies and a report."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from demur.bundles import Bundle
from demur.offline import Predictor, Settings, open_predictor
from demur_training.calibration.by_task import CALIBRATING
from demur_training.calibration.inheriting import inherited_requests
from demur_training.calibration.run import fit_policies
from demur_training.calibration.usual import store_usual_policies, usual_requests
from demur_training.datasets import Dataset, Split
from demur_training.evaluation.measure import Metrics, measure
from demur_training.evaluation.report import write_report


def calibrate_and_report(
    bundle: Bundle,
    dataset: Dataset,
    splits: NDArray[np.int8],
    settings: Settings,
    *,
    sweep_images: int,
    show_images: bool,
    defaults: Sequence[str] = (),
    succeeds: Bundle | None = None,
) -> Metrics:
    """`defaults` are the policies that may become the default, the preferred one first. Unless
    the task usually has them as defaults too, its own are taken.

    A bundle that `succeeds` another also gets that one's policies, fitted anew, and its default.
    """
    predictor = open_predictor(bundle, settings, require_noise=False)
    guide, rows = (
        np.flatnonzero(splits == Split.VALIDATION),
        np.flatnonzero(splits == Split.CALIBRATION),
    )
    requests = usual_requests(predictor, may_promise=not dataset.source.biased)
    inherited = inherited_requests(succeeds, predictor) if succeeds else {}
    policies = fit_policies(predictor, dataset, guide, rows, requests | inherited)
    kept = succeeds.default_policy if succeeds and succeeds.default_policy in inherited else None
    usual = CALIBRATING[bundle.manifest.task].defaults
    defaults = [name for name in defaults if name in usual] or usual
    bundle = store_usual_policies(bundle, policies, defaults, kept)
    evaluation = measure(
        Predictor(bundle, predictor.settings, predictor.source),
        dataset,
        np.flatnonzero(splits == Split.TEST),
        sweep_images=sweep_images,
        show_images=show_images,
    )
    write_report([evaluation], bundle.folder)
    return evaluation.metrics
