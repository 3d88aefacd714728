"""Does a dropout network know that it cannot extrapolate? Gal's figure of the CO2 at Mauna Loa.

Usage: python -m benchmarks.results.mauna_loa CSV
The table has the columns `date` (YYYYMMDD) and `co2`. It writes mauna-loa.png and a table in
README.md, both here.
"""

import csv
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn

from benchmarks.results.common import PAGE, publish
from demur.tasks import open_task
from demur.tasks.task import summarise
from demur_training.networks.devices import half_precision
from demur_training.networks.layers import Noise

LAYERS, WIDTH, RATE, STEPS, BATCH, DRAWS = 4, 1_024, 0.1, 1_500, 64, 100
FIRST_UNSEEN, LAST_DRAWN = 1975, 2030
YEARS_TABLED = (1967, 1985, 2000, 2030)
ACTIVATIONS = {"ReLU": nn.ReLU, "tanh": nn.Tanh}


def monthly_means(path):
    months = defaultdict(list)
    with path.open(newline="") as file:
        for row in csv.DictReader(file):
            if row["co2"]:
                year, month = int(row["date"][:4]), int(row["date"][4:6])
                months[year + (month - 0.5) / 12].append(float(row["co2"]))
    return np.array(list(months)), np.array([np.mean(weeks) for weeks in months.values()])


def trained(activation, inputs, targets):
    torch.manual_seed(0)
    noise, network = Noise("bernoulli-dropout", RATE), nn.Sequential()
    for width in (1, *[WIDTH] * (LAYERS - 1)):
        network.extend([nn.Linear(width, WIDTH), activation(), noise.on_units()])
    network.append(nn.Linear(WIDTH, 1))
    optimiser = torch.optim.AdamW(network.parameters(), lr=3e-4, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, STEPS)
    for _ in range(STEPS):
        batch = torch.randint(len(inputs), (BATCH,))
        with half_precision(inputs.device):
            outputs = network(inputs[batch])
        optimiser.zero_grad()
        nn.functional.mse_loss(outputs.float(), targets[batch]).backward()
        optimiser.step()
        schedule.step()
    return network.eval().requires_grad_(False)


def extrapolate(activation, years, co2, wanted):
    """The regression summary at each `wanted` year. As in Gal's model, all have one noise."""

    def standard(values, like):
        return torch.tensor((values - like.mean()) / like.std()).float()[:, None]

    network = trained(activation, standard(years, years), standard(co2, co2))

    def draw(at):
        draws = torch.cat([network(standard(at, years)) for _ in range(DRAWS)], 1)
        return draws.numpy() * co2.std() + co2.mean()

    noise, values = np.square(draw(years).mean(axis=1) - co2).mean(), draw(wanted)
    task = open_task("regression", (), error_limit=1)
    return summarise(task, np.stack([values, np.full_like(values, noise)], axis=2))


def main(path):
    years, co2 = monthly_means(path)
    seen, wanted = years < FIRST_UNSEEN, np.arange(1958, LAST_DRAWN + 0.1, 0.25)
    figure, rows = Figure((10, 3.8), layout="constrained"), []
    panels = figure.subplots(1, 2, sharey=True)
    for axes, (name, activation) in zip(panels, ACTIVATIONS.items(), strict=True):
        summary = extrapolate(activation, years[seen], co2[seen], wanted)
        mean, scores = summary.predicted, summary.scores
        for score, shade in (("total", 0.2), ("epistemic", 0.35)):
            band = mean - 2 * scores[score], mean + 2 * scores[score]
            axes.fill_between(wanted, *band, color="C0", alpha=shade, lw=0, label=f"2 sd, {score}")
        axes.plot(wanted, mean, "C0", label="Mean of the draws")
        axes.plot(years[seen], co2[seen], "C3", lw=0.8, label="Training months")
        axes.plot(years[~seen], co2[~seen], "0.4", lw=0.6, label="Later months")
        axes.axvline(FIRST_UNSEEN, color="0.4", ls="--", lw=0.8)
        axes.set(title=name, xlabel="Year", xlim=(wanted[0], wanted[-1]))
        spread = np.interp(YEARS_TABLED, wanted, scores["epistemic"])
        inside = np.abs(np.interp(years, wanted, mean) - co2) <= 2 * np.interp(
            years, wanted, scores["total"]
        )
        covered = [f"{inside[part].mean():.0%}" for part in (seen, ~seen)]
        rows.append([name, *(f"{value:.2f}" for value in spread), *covered])
    panels[0].set_ylabel("CO2, parts per million")
    panels[1].legend(loc="upper left", bbox_to_anchor=(0.25, 1), frameon=False, fontsize="small")
    figure.savefig(PAGE.with_name("mauna-loa.png"), dpi=90)
    head = ["Units", *map(str, YEARS_TABLED), "Training months in the band", "Later months in it"]
    publish("mauna-loa", head, rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
