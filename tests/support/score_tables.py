"""Tables of scores of a model whose errors are known, and whose score does not find them."""

import csv

import numpy as np

from demur.bundles import Bundle
from tests.support.data import demur


def write_scores(path, generator, errors, **columns):
    """A row is wrong with its chance in `errors`. Columns are lists, or one value for all."""
    sureness, wrong = generator.uniform(0.9, 1, len(errors)), generator.random(len(errors)) < errors
    others = [np.broadcast_to(values, len(errors)) for values in columns.values()]
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["label", "a", "b", *columns])
        writer.writerows(
            zip(np.where(wrong, "b", "a"), sureness, 1 - sureness, *others, strict=True)
        )
    return path


def import_scores(folder, errors, seed=0, **columns):
    table = write_scores(folder.with_suffix(".csv"), np.random.default_rng(seed), errors, **columns)
    assert demur("import", table, "--label-column", "label", "--out", folder) is None
    return Bundle.open(folder)
