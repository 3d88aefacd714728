"""`demur import`."""

import math
import shlex
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from demur.bundles.manifest import REPORT
from demur.bundles.passes import MOST_MEMBERS
from demur.cli.data_options import OPTION, TaskOption, reads_data
from demur.cli.options import (
    DeviceOption,
    Int8Option,
    KeepExamplesOption,
    MaxUnfamiliarOption,
    MinDiceOption,
    NoImagesOption,
    SkipUnreadableOption,
    SweepImagesOption,
    ViewsOption,
    check_limits,
    read_rate,
)
from demur.core.errors import OptionError
from demur.core.settings import read_settings
from demur.images.preprocessing import Resize
from demur.tasks import TaskName

if TYPE_CHECKING:
    from demur_training.data import DataRequest


@reads_data(OPTION)
def import_model(
    model: Annotated[
        list[str],
        Argument(
            metavar="MODEL...",
            help="An .onnx file, hf:NAME, timm:NAME, a folder saved by either, or a table of "
            "probabilities with labels. Several networks make an ensemble.",
        ),
    ],
    out: Annotated[Path, Option(metavar="DIR", help="The bundle's folder.")],
    *,
    data: "DataRequest",
    task: TaskOption = None,
    min_dice: MinDiceOption = None,
    tolerance: Annotated[
        float | None, Option(help="Regression: a value that is further off is wrong.")
    ] = None,
    second_output: Annotated[
        Literal["log-variance", "variance", "deviation"] | None,
        Option(help="Regression: what a second number is. Default: what fits --data best."),
    ] = None,
    draws: Annotated[
        Literal["laplace", "sgld", "dropout", "none"] | None,
        Option(help="Where the draws come from. Default: laplace with --data, else none."),
    ] = None,
    views: ViewsOption = 1,
    classes: Annotated[
        str | None,
        Option(metavar="A,B|FILE", help="The classes in the model's order; in a file, one a line."),
    ] = None,
    size: Annotated[
        int | None,
        Option(min=1, max=4096, help="The input's or a tile's side, if the model does not fix it."),
    ] = None,
    mean: Annotated[
        str | None, Option(metavar="R,G,B", help="Subtracted from pixels in [0, 1].")
    ] = None,
    std: Annotated[str | None, Option(metavar="R,G,B", help="Divides them after that.")] = None,
    bgr: Annotated[bool, Option("--bgr", help="The model takes blue first, as in OpenCV.")] = False,
    resize: Annotated[
        Resize | None, Option(help="For images of another shape. Default: stretch.")
    ] = None,
    intensity_range: Annotated[
        tuple[float, float] | None,
        Option(metavar="BLACK WHITE", help="For files of more than 8 bits."),
    ] = None,
    output: Annotated[
        str | None, Option(metavar="NAME", help="The output with the answer, among several.")
    ] = None,
    values: Annotated[
        Literal["probabilities", "percentages", "logits"] | None,
        Option(help="What a table's numbers are, where that is not evident."),
    ] = None,
    samples: Annotated[
        int | None,
        Option(min=2, max=1_000, help="T, the draws an image. Default: 100, or 16 for masks."),
    ] = None,
    seed: Annotated[int, Option(min=0, max=2**32)] = 0,
    skip_unreadable: SkipUnreadableOption = False,
    int8: Int8Option = False,
    no_images: NoImagesOption = False,
    max_unfamiliar: MaxUnfamiliarOption = None,
    keep_examples: KeepExamplesOption = False,
    sweep_images: SweepImagesOption = 100,
    device: DeviceOption = None,
) -> None:
    """Make a bundle of a model that you already have. With --data, calibrate it too.

    The data must be images that the model did not learn from. A table is its own data.
    """
    from demur_training.data import open_source
    from demur_training.data.scores.table import is_table
    from demur_training.graphs.class_names import read_class_names
    from demur_training.graphs.options import ImportOptions
    from demur_training.make.importing import models as run
    from demur_training.make.importing.score_tables import import_table
    from demur_training.make.retraining.origin import remember_import
    from demur_training.reports.summary import summary_lines, warning_lines

    if intensity_range and not -1e30 < intensity_range[0] < intensity_range[1] < 1e30:
        raise OptionError("--intensity-range must rise from black to white.")
    if len(model) > MOST_MEMBERS:
        raise OptionError(f"An ensemble has at most {MOST_MEMBERS} models, not {len(model)}.")
    if len(model) > 1 and (table := next(filter(is_table, model), None)):
        raise OptionError(f"{table} is a table, which is imported alone; labels go with --data.")
    check_limits(min_dice, tolerance)
    owners: dict[str, tuple[object, TaskName]] = {
        "min-dice": (min_dice, "segmentation"),
        "tolerance": (tolerance, "regression"),
        "second-output": (second_output, "regression"),
    }
    for name, (given, owner) in owners.items():
        if given and (task := task or owner) != owner:
            raise OptionError(f"--{name} is for {owner}, and not for {task}.")
    data = replace(data, task=task)
    options = ImportOptions(
        task=task,
        error_limit=min_dice or tolerance,
        second_output=second_output,
        model=model[0],
        further_models=tuple(model[1:]),
        views=views,
        out=out,
        draws=draws,
        samples=samples,
        seed=seed,
        classes=read_class_names(classes) if classes else None,
        size=size,
        mean=_numbers("--mean", mean, above=-math.inf),
        std=_numbers("--std", std, above=0),
        bgr=bgr,
        resize=resize,
        intensity_range=intensity_range,
        output=output,
        skip_unreadable=skip_unreadable,
        show_images=not no_images,
        keep_examples=keep_examples,
        int8=int8,
        max_unfamiliar=read_rate(max_unfamiliar) if max_unfamiliar else None,
        sweep_images=sweep_images,
    )
    settings, metrics = read_settings(device=device), None
    if is_table(options.model):
        for_images = {
            f"task {task}": task and task != "classification",
            "data": data.paths,
            "images": data.images,
            "draws": draws not in (None, "none"),
            "views": views > 1,
            "size": size,
            "mean": mean,
            "std": std,
            "bgr": bgr,
            "resize": resize,
            "intensity-range": intensity_range,
            "output": output,
            "max-unfamiliar": max_unfamiliar,
            "keep-examples": keep_examples,
            "int8": int8,
        }
        if flag := next((name for name, given in for_images.items() if given), None):
            raise OptionError(f"--{flag} is for a model that takes images, not for a table.")
        data = replace(data, paths=tuple(model))
        metrics = import_table(data, out, options.classes, values, seed, settings)
    elif values:
        raise OptionError("--values is for a table of scores.")
    else:
        source = open_source(data) if data.paths else None
        # Data with classes is the default, and says nothing against what the graph gives.
        if source and source.task != "classification":
            options = replace(options, task=source.task)
        metrics = run.import_model(options, source, settings)
    remember_import(out, data, options.show_images)
    if metrics:
        print(*summary_lines(metrics), f"Report: {out / REPORT}", sep="\n")
    else:
        print(f"Wrote {out}. It refers everything until `demur calibrate` gives it a policy.")
    print(f"Serve it with: demur serve --model-store {shlex.quote(str(out))}")
    for line in warning_lines(metrics) if metrics else ():
        print(line)


def _numbers(flag: str, text: str | None, above: float) -> tuple[float, ...] | None:
    """From `0.5` or `0.485,0.456,0.406`, also with the brackets and spaces of pasted code."""
    if text is None:
        return None
    try:
        numbers = tuple(float(part) for part in text.strip("[]() ").split(","))
    except ValueError:
        numbers = ()
    if len(numbers) not in (1, 3) or not all(above < number < math.inf for number in numbers):
        kind = "number" if above < 0 else "positive number"
        raise OptionError(f"{flag} takes one {kind}, or three with commas, not '{text}'.")
    # Such values are for pixels from 0 to 255, and would turn every image into the same one.
    if max(numbers) > 2:
        scaled = ",".join(f"{number / 255:.4g}" for number in numbers)
        raise OptionError(
            f"{flag} applies to pixels in [0, 1], so divide both --mean and --std by 255 "
            f"(--std is 0.003922 if the model divides by nothing): {flag} {scaled}."
        )
    return numbers
