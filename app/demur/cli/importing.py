"""`demur import`."""

import math
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from demur.bundles.passes import MOST_MEMBERS
from demur.cli.data_options import OPTION, TaskOption, reads_data
from demur.cli.finishing import print_result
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
from demur.images.scaling import Resize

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
    then: Annotated[
        str | None,
        Option(
            metavar="MODEL",
            help="Make a cascade: this model joins in on the images that the first finds hard. "
            "Either may also be a bundle.",
        ),
    ] = None,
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
        Option(
            metavar="A,B|FILE",
            help="The classes in the model's order; in a file, one a line. Of a detector's own, "
            "those to keep.",
        ),
    ] = None,
    size: Annotated[
        int | None,
        Option(min=1, max=4096, help="The input's or a tile's side, if the model does not fix it."),
    ] = None,
    mean: Annotated[
        str | None, Option(metavar="R,G,B", help="Subtracted from pixels in [0, 1].")
    ] = None,
    std: Annotated[str | None, Option(metavar="R,G,B", help="Divides them after that.")] = None,
    bgr: Annotated[
        bool | None, Option("--bgr/--rgb", help="Whether the model takes blue first, as in OpenCV.")
    ] = None,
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
        Option(help="What a table's or a graph's numbers are, where that is not evident."),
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
    from demur_training.data.score_tables import is_table
    from demur_training.graphs.class_names import read_class_names
    from demur_training.make.importing import models
    from demur_training.make.importing.cascade import import_cascade
    from demur_training.make.importing.score_tables import import_table
    from demur_training.make.retraining.origin import remember_import
    from demur_training.options import ImportOptions
    from demur_training.tasks import task_of_options
    from demur_training.tasks.reading import open_source

    if len(model) > MOST_MEMBERS:
        raise OptionError(f"An ensemble has at most {MOST_MEMBERS} models, not {len(model)}.")
    tables = [name for name in model if is_table(name)]
    if tables and len(model) > 1:
        raise OptionError(
            f"{tables[0]} is a table, which is imported alone; labels go with --data."
        )
    if data.normal and not tables:
        raise OptionError("--normal imports a table of a model's anomaly scores, and no network.")
    check_limits(min_dice, tolerance, intensity_range)
    of_one_task = {"min_dice": min_dice, "tolerance": tolerance, "second_output": second_output}
    task = task_of_options(task, [name for name, value in of_one_task.items() if value])
    if data.paths and not (task or tables or then):
        task = models.stated_task(model[0])
    data = replace(data, task=task)
    options = ImportOptions(
        task=task,
        min_dice=min_dice,
        tolerance=tolerance,
        second_output=second_output,
        model=model[0],
        further_models=tuple(model[1:]),
        then=then,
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
        values=values,
        allow_odd_data=data.allow_odd_data,
        skip_unreadable=skip_unreadable,
        show_images=not no_images,
        keep_examples=keep_examples,
        int8=int8,
        max_unfamiliar=read_rate(max_unfamiliar) if max_unfamiliar else None,
        sweep_images=sweep_images,
    )
    settings, metrics = read_settings(device=device), None
    if then:
        metrics = import_cascade(options, data, settings)
    elif tables:
        metrics = import_table(data, options, settings)
        data = replace(data, paths=tuple(tables))
    else:
        metrics = models.import_model(options, open_source(data) if data.paths else None, settings)
    remember_import(out, data, options.show_images)
    print_result(out, metrics, can_be_served=True)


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
