"""The one way to open a model: on the right device, warmed up, and checked against its bundle."""

import logging
import os
from typing import cast

import numpy as np
from numpy.typing import NDArray

from demur.bundles.bundle import Bundle
from demur.bundles.manifest import MANIFEST
from demur.core.errors import BundleError, DemurError, DeviceError
from demur.core.settings import Device, Settings, read_settings
from demur.models.discovery import find_bundle
from demur.models.predictor import Predictor
from demur.runtime.draws import open_draws
from demur.runtime.draws.passes import CascadeSource
from demur.runtime.draws.reference import TOLERANCE, check_reference, probe, reference_draws
from demur.runtime.replays import recording
from demur.runtime.session import CPU, usable_gpu
from demur.tasks.task import summarise
from demur.tasks.totals import TotalsOfClasses

# About the most numbers of one image that the start-up check draws. A large tile would give more.
MOST_CHECKED = 2**23

log = logging.getLogger("demur")


def load(model: str | os.PathLike[str] | None = None, *, device: Device | None = None) -> Predictor:
    """Load a bundle from a folder or by its name in the store; with neither, the default model."""
    settings = read_settings(device=device)
    return open_predictor(find_bundle(model, settings), settings)


def open_predictor(
    bundle: Bundle, settings: Settings, *, require_noise: bool = True, cold_on_cpu: bool = False
) -> Predictor:
    """If the GPU fails or gives other draws, do without CUDA graphs; then, with `auto`, without it.

    `cold_on_cpu` leaves the warm-up to the first image, which saves memory if none comes.
    """

    def checked(**changes: str) -> Predictor:
        predictor = _predictor(bundle, settings.model_copy(update=changes))
        stays_cold = cold_on_cpu and predictor.source.provider == CPU
        if predictor.source.warmed_sizes and not stays_cold:
            warm_up(predictor, require_noise=require_noise)
        return predictor

    try:
        try:
            return checked()
        except DeviceError as error:
            if settings.cuda_graphs == "off":
                raise
            cause = str(error)
        predictor = checked(cuda_graphs="off")
        log.warning("Model '%s' runs without CUDA graphs. %s", bundle.name, cause)
        return predictor
    except DeviceError as error:
        if settings.device != "auto":
            raise
        log.warning("Using the CPU. %s", error)
    return checked(device="cpu")


def with_noise_rate(predictor: Predictor, rate: float) -> Predictor:
    """The same model on the same device, with another drop rate; 0 turns its noise off."""
    return _predictor(predictor.bundle, predictor.settings, rate)


def _predictor(bundle: Bundle, settings: Settings, rate: float | None = None) -> Predictor:
    return Predictor(bundle, settings, open_draws(bundle, settings, rate))


def warm_up(predictor: Predictor, *, require_noise: bool = True) -> None:
    """Run the whole path, and refuse draws that are all equal or differ from the bundle's.

    A GPU may compute each batch size in another way, so every image of every size is compared.
    """
    bundle, source, samples = predictor.bundle, predictor.source, predictor.bundle.manifest.samples
    if isinstance(source, CascadeSource):
        second = Predictor(bundle.second, predictor.settings, source.members[1])
        warm_up(second, require_noise=False)
        # A first model without draws gives its one answer for each of the second's.
        require_noise &= bundle.manifest.method != "none"
    try:
        with recording():
            for size in source.warmed_sizes:
                list(predictor.sample(probe(bundle, size)))
                # No more than the predictor draws for at once, less after a lack of memory.
                outputs = _checked_draws(predictor, min(size, predictor.step_size(samples)))
    except DemurError:
        raise
    except Exception as error:  # ONNX Runtime's errors share no base class.
        if source.provider != CPU:
            gpu = usable_gpu(predictor.settings.gpu)
            raise gpu.failure(f"model '{bundle.name}' cannot run ({error})") from error
        raise bundle.damaged(MANIFEST, f"it does not fit the graphs ({error})") from error
    if require_noise and predictor.has_draws and (outputs[0] == outputs[0, 0]).all():
        raise BundleError(
            f"Every draw of model '{bundle.name}' is the same, so it cannot tell how unsure it "
            "is. Only a model with noise can be served.",
            code="draws_do_not_vary",
        )


def _checked_draws(predictor: Predictor, count: int) -> NDArray[np.float32]:
    bundle, task, images = predictor.bundle, predictor.task, np.arange(count)
    pixels = probe(bundle, count)
    fitting = max(
        MOST_CHECKED // task.draw_size(pixels.shape), reference_draws(bundle.manifest)[-1] + 1
    )
    batch, samples = predictor.source.begin(pixels), min(bundle.manifest.samples, fitting)
    outputs = batch.draw(images, 0, samples)
    check_reference(bundle, predictor.source.provider, outputs)
    if batch.sums:
        on_device = cast(TotalsOfClasses, task.totals(count))
        for some, sums in batch.sums(samples):
            on_device.merge(some, sums)
        found, expected = on_device.summary(), summarise(task, task.to_draws(outputs))
        for name in ("sigma_model", "predictive_entropy", "mutual_information"):
            if not np.allclose(found.scores[name], expected.scores[name], 0, TOLERANCE, True):
                raise DeviceError(f"The device sums up the draws of '{bundle.name}' wrongly.")
    return outputs
