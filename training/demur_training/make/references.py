"""Recording a bundle's first draws on a CPU, which every device must then reproduce."""

import numpy as np

from demur.core.bundles import REFERENCE, Bundle
from demur.core.settings import read_settings
from demur.runtime.draws import open_draws
from demur.runtime.draws.reference import probe, reference_draws, reference_file
from demur_training.writing import add_file


def add_reference(bundle: Bundle) -> Bundle:
    source, kept = open_draws(bundle, read_settings(device="cpu")), reference_draws(bundle.manifest)
    outputs = source.begin(probe(bundle)).draw(np.arange(1), 0, kept[-1] + 1)[0, kept]
    del source  # It holds the weights, which `add_file` is about to read again.
    return add_file(bundle, REFERENCE, reference_file(outputs))
