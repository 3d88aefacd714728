"""Making a release's small bundles: one for each task and each source of draws."""

import shutil

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

import demur_training
from tests.releases import making_inputs as inputs
from tests.releases.running import demur

# What each model in the store is asked about.
MAKERS = {
    "colours": inputs.colour,
    "pair": inputs.colour,
    "untrained": inputs.colour,
    "parts": inputs.part,
    "cells": inputs.cell,
    "shades": inputs.shade,
    "trained": inputs.shade,
    "pets": inputs.pet,
    "panel": inputs.pet_draws,
}
# Data and reports are large, so only one model keeps each.
WITH_DATA, WITH_REPORT = "parts", "panel"
STEPS = 250

RISK = "--rule risk --max-error 5%"
COLOUR_POLICIES = {
    "risk": f"{RISK} --default",
    "by-class": f"{RISK} --max-error red=8% --max-missed green=5% --always-refer blue",
    "by-group": "--rule risk --max-error 10%",
    "fast": f"{RISK} --fast",
    "budget": "--rule budget --max-referred 30% --score mutual_information",
    "sets": f"{RISK} --set-coverage 97% --max-unfamiliar 2%",
    "class-sets": f"{RISK} --set-coverage 95% --set-per-class --prevalence red=50%",
    "uncertified": "--rule risk --max-error 0.01%",
}
SCREENING = "--rule risk --min-sensitivity scratched=90% --min-specificity scratched=90%"
QUICK = ["--no-images", "--sweep-images", 0]


def many(make, count, random):
    return [make(random) for _ in range(count)]


def fitted(network, examples, loss, classes=None):
    """The network after a short training on pixels from 0 to 1."""
    pixels = np.stack([np.atleast_3d(pixels) for pixels, _ in examples])
    given = torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255
    truths = np.stack([classes.index(truth) if classes else truth for _, truth in examples])
    wanted = torch.from_numpy(truths)
    wanted = wanted.long() if loss is cross_entropy else wanted.float()[:, None]
    optimiser = torch.optim.Adam(network.parameters(), 0.02)
    # Batch norm's running figures need the weights to come to rest.
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, STEPS)
    for _ in range(STEPS):
        optimiser.zero_grad()
        loss(network(given), wanted).backward()
        optimiser.step()
        schedule.step()
    return network.eval()


def convolution(channels):
    return nn.Conv2d(channels, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()


def pooling_network(channels, outputs):
    return nn.Sequential(
        *convolution(channels),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.1)),
        *(nn.Linear(8, 16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, outputs)),
    )


def write_onnx(network, shape, file, free_axes=(0,)):
    free = dict.fromkeys(free_axes, torch.export.Dim.DYNAMIC)
    program = torch.onnx.export(
        network, (torch.zeros(2, *shape),), dynamic_shapes=(free,), verbose=False
    )
    # The exporter notes the source file of each node.
    for node in program.model.graph:
        node.metadata_props.clear()
    program.save(file, external_data=False)
    return file


def write_models(store, spare, scratch):
    """Fill the store. The bundles in `spare` are added as versions later."""
    random = np.random.default_rng(0)
    torch.manual_seed(0)
    for write in (write_colours, write_parts, write_cells, write_shades, write_pets):
        write(store, spare, scratch, random)
    demur("init", "--classes", ",".join(inputs.COLOURS), "--out", store / "untrained")
    for bundle in (*store.iterdir(), *spare.iterdir()):
        if bundle.name != WITH_REPORT:
            remove_large_files(bundle)


def remove_large_files(bundle):
    """Serving needs neither the checkpoint nor the report."""
    shutil.rmtree(bundle / "run", ignore_errors=True)
    for name in ("report.html", "metrics.json", "predictions.csv"):
        (bundle / name).unlink(missing_ok=True)


def write_colours(store, spare, scratch, random):
    """Exported networks with dropout and every kind of policy, and an ensemble with views."""
    examples = many(inputs.colour, 300, random)
    training = inputs.write_labelled(scratch / "colours-training", examples)
    held_out = inputs.write_labelled(scratch / "colours", many(inputs.colour, 1_500, random))
    graphs = []
    for out in (store / "colours", spare / "colours-withdrawn", spare / "colours-challenger"):
        network = fitted(pooling_network(3, 3), examples, cross_entropy, inputs.COLOURS)
        graphs.append(write_onnx(network, (3, 16, 16), scratch / f"{out.name}.onnx"))
        demur_training.export(
            network, out, classes=inputs.COLOURS, size=16, samples=20, training_data=training
        )
        for name, options in COLOUR_POLICIES.items():
            data = held_out.with_name("grouped.csv") if name == "by-group" else held_out
            demur("calibrate", out, data, "--name", name, *options.split())
    demur(
        *("import", *graphs[:2], "--data", held_out, "--out", store / "pair", *QUICK),
        *("--classes", ",".join(inputs.COLOURS), "--views", 2, "--draws", "sgld", "--samples", 20),
    )


def write_parts(store, spare, scratch, random):
    """A Laplace import of two classes, with a screening policy and kept examples."""
    examples = many(inputs.part, 400, random)
    network = fitted(pooling_network(1, 2), examples, cross_entropy, inputs.PARTS)
    graph = write_onnx(network, (1, 8, 8), scratch / "parts.onnx")
    data = inputs.write_archive(scratch / "data/parts.tar.gz", many(inputs.part, 900, random))
    demur(
        *("import", graph, "--data", data, "--out", store / "parts", *QUICK),
        *("--classes", ",".join(inputs.PARTS), "--samples", 20, "--keep-examples"),
    )
    demur("calibrate", store / "parts", data, *SCREENING.split(), "--default")


def write_cells(store, spare, scratch, random):
    network = nn.Sequential(*convolution(3), nn.Conv2d(8, 3, 1))
    fitted(network, many(inputs.cell, 60, random), cross_entropy)
    graph = write_onnx(network, (3, 20, 24), scratch / "cells.onnx", free_axes=(0, 2, 3))
    data = inputs.write_masked(scratch / "cells", many(inputs.cell, 400, random))
    usual = ["--classes", ",".join(inputs.CELLS), "--min-dice", 0.8, "--size", 32, *QUICK]
    for out, options in {
        store / "cells": "--draws laplace --samples 4",
        spare / "cells-challenger": "--draws none",
    }.items():
        demur("import", graph, "--data", data, "--out", out, *usual, *options.split())


def write_shades(store, spare, scratch, random):
    """Imports of a network for numbers, and an ensemble from `demur train`."""
    network = fitted(pooling_network(3, 1), many(inputs.shade, 300, random), mse_loss)
    graph = write_onnx(network, (3, 16, 16), scratch / "shades.onnx")
    data = inputs.write_labelled(scratch / "shades", many(inputs.shade, 900, random), "value")
    usual = ["--task", "regression", "--tolerance", 1, *QUICK]
    for out, options in {
        store / "shades": "--draws laplace --samples 20",
        spare / "shades-dismissed": "--draws dropout --samples 20",
        spare / "shades-challenger": "--draws none",
    }.items():
        demur("import", graph, "--data", data, "--out", out, *usual, *options.split())
    options = "--net small --noise gaussian-dropout --epochs 8 --samples 20 --members 2 --views 2"
    demur("train", data, "--out", store / "trained", *usual, *options.split())


def write_pets(store, spare, scratch, random):
    """Two models that run elsewhere."""
    scores = inputs.write_scores(scratch / "pets.csv", many(inputs.pet, 1_200, random))
    draws = inputs.write_draws(scratch / "panel.csv", many(inputs.pet_draws, 1_200, random))
    for table in (scores, draws):
        demur("import", table, "--out", store / table.stem)
