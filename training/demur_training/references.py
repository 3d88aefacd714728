"""Recording a bundle's first draws on a CPU, which every device must then reproduce."""

import numpy as np

from demur.bundles import REFERENCE, Bundle
from demur.offline import DRAWS_KEPT, SOURCES, probe, read_settings, reference_file
from demur_training.writing import add_file


def add_reference(bundle: Bundle) -> Bundle:
    source = SOURCES[bundle.manifest.draws](bundle, read_settings(device="cpu"), None)
    count = min(DRAWS_KEPT, bundle.manifest.samples)
    outputs = source.begin(probe(bundle)).draw(np.arange(1), 0, count)[0]
    del source  # It holds the weights, which `add_file` is about to read again.
    return add_file(bundle, REFERENCE, reference_file(outputs))
