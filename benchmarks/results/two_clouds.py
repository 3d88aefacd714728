"""Where is each kind of Bayesian network unsure, on two Gaussian clouds in the plane?

Usage: python -m benchmarks.results.two_clouds
Every network has five hidden units. It writes two-clouds.png and a table in README.md, both here.
"""

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn

from benchmarks.results.common import PAGE, publish
from demur.tasks.classification import Classification, softmax
from demur.tasks.task import summarise
from demur_training.graphs.laplace import Curvature
from demur_training.networks.layers import FAMILIES, Noise
from demur_training.tasks.classification.last_layer import sample_last_layer

POINTS, HIDDEN, DRAWS, RATE, STEPS = 40, 5, 200, 0.3, 1_500
# The precision of the Gaussian prior on every weight.
PRIOR = 1.0
CENTRES, EDGE, SIDE = np.array([[-1.5, -1.5], [1.5, 1.5]]), 10, 101
SGLD_STEP, SGLD_THINNING = 0.01, 100


def clouds(count, seed):
    labels = np.arange(count) % 2
    points = CENTRES[labels] + np.random.default_rng(seed).normal(size=(count, 2))
    return torch.tensor(points, dtype=torch.float32), torch.tensor(labels)


POINTS_SEEN, LABELS = clouds(POINTS, seed=0)


def energy(network):
    """The negative logarithm of the posterior."""
    fit = nn.functional.cross_entropy(network(POINTS_SEEN), LABELS, reduction="sum")
    return fit + PRIOR / 2 * sum(weights.square().sum() for weights in network.parameters())


def trained(family):
    torch.manual_seed(0)
    noise = Noise(family, RATE)
    first, last = (noise.on_weights(nn.Linear(*shape)) for shape in ((2, HIDDEN), (HIDDEN, 2)))
    network = nn.Sequential(first, nn.ReLU(), noise.on_units(), last)
    optimiser = torch.optim.Adam(network.parameters(), lr=0.02)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, STEPS)
    for _ in range(STEPS):
        optimiser.zero_grad()
        energy(network).backward()
        optimiser.step()
        schedule.step()
    return network.eval()


def whole_network_sgld(points):
    network, draws = trained("none"), []
    for step in range(1, DRAWS * SGLD_THINNING + 1):
        gradients = torch.autograd.grad(energy(network), list(network.parameters()))
        with torch.no_grad():
            for weights, gradient in zip(network.parameters(), gradients, strict=True):
                weights += SGLD_STEP**0.5 * torch.randn_like(weights) - SGLD_STEP / 2 * gradient
            if step % SGLD_THINNING == 0:
                draws.append(network(points).numpy())
    return np.stack(draws, axis=1)


def logits_by_method(points):
    """For each method, (N, T, 2) logits."""
    plain = trained("none").requires_grad_(False)
    inputs, logits = plain[:2](POINTS_SEEN).numpy(), plain(POINTS_SEEN).numpy()
    hidden, mean = plain[:2](points).numpy(), plain(points).numpy()[:, None]
    yield "MAP", mean.repeat(DRAWS, axis=1)
    yield "SGLD", whole_network_sgld(points)
    changes = sample_last_layer(inputs, logits, LABELS.numpy(), PRIOR, DRAWS, seed=0)
    yield (
        "last-layer SGLD",
        mean + np.einsum("nd,tdk->ntk", hidden, changes[:, :-1]) + changes[:, -1],
    )
    curvature, noise = (
        Curvature.measure(inputs, logits),
        np.random.default_rng(0).normal(size=(DRAWS, 2)),
    )
    spread = curvature.deviations(hidden, PRIOR)[:, None] * noise @ curvature.output_axes.T
    yield "last-layer Laplace", mean + spread
    for family in (name for name in FAMILIES if name != "none"):
        network = trained(family).requires_grad_(False)
        yield family, np.stack([network(points).numpy() for _ in range(DRAWS)], axis=1)


def main():
    line = np.linspace(-EDGE, EDGE, SIDE)
    grid = torch.tensor(np.stack(np.meshgrid(line, line), axis=2).reshape(-1, 2)).float()
    held_out, truth = clouds(2_000, seed=1)
    far = (torch.cdist(grid, POINTS_SEEN).amin(dim=1) > 4).numpy()
    figure, rows = Figure((9, 8.4), layout="constrained"), []
    panels = figure.subplots(3, 3, sharex=True, sharey=True).ravel()
    methods = logits_by_method(torch.cat([grid, held_out]))
    for axes, (name, logits) in zip(panels, methods, strict=True):
        summary = summarise(Classification(("blue", "red")), softmax(logits))
        on_grid, tested = np.split(summary.mean, [len(grid)])
        near = summary.scores["mutual_information"][len(grid) :].mean()
        away = summary.scores["mutual_information"][: len(grid)][far].mean()
        accuracy = (tested.argmax(axis=1) == truth.numpy()).mean()
        loss = -np.log(tested[np.arange(len(truth)), truth]).mean()
        rows.append([name, f"{accuracy:.1%}", f"{loss:.3f}", f"{near:.3f}", f"{away:.3f}"])
        levels = np.linspace(0, 1, 11)
        filled = axes.contourf(line, line, on_grid[:, 1].reshape(SIDE, SIDE), levels, cmap="RdBu_r")
        axes.scatter(*POINTS_SEEN.T, 12, LABELS, cmap="RdBu_r", edgecolors="white", linewidths=0.5)
        axes.set(title=name, aspect="equal")
    figure.colorbar(filled, ax=panels, label="Mean probability of the red class", shrink=0.6)
    figure.savefig(PAGE.with_name("two-clouds.png"), dpi=90)
    publish("two-clouds", ["Method", "Accuracy", "NLL", "Near the data", "Far from it"], rows)


if __name__ == "__main__":
    main()
