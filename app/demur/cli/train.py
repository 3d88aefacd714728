"""`demur train`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from demur.bundles.passes import MOST_MEMBERS
from demur.cli.data_options import TaskOption, reads_data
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
from demur.images.scaling import Resize

if TYPE_CHECKING:
    from demur_training.data import DataRequest


@reads_data()
def train(
    data: "DataRequest",
    out: Annotated[Path, Option(metavar="DIR", help="The bundle's folder.")],
    task: TaskOption = None,
    min_dice: MinDiceOption = None,
    tolerance: Annotated[
        float | None,
        Option(help="Regression: a value that is further off is wrong. Default: from the labels."),
    ] = None,
    net: Annotated[
        str | None,
        Option(
            help="compact, resnet, resnet18, lenet-all-mc, small, hf:NAME or timm:NAME. "
            "Default: chosen for the data."
        ),
    ] = None,
    then: Annotated[
        str | None,
        Option(
            metavar="NET",
            help="Make a cascade, in which this network joins in on hard images. A backbone stays "
            "frozen. Default: if the trials show that it pays.",
        ),
    ] = None,
    minutes: Annotated[
        float | None,
        Option(min=0.1, max=1e5, help="The time to fit the run into. Default: 15, without --net."),
    ] = None,
    noise: Annotated[
        str | None,
        Option(
            help="bernoulli-dropout (the default), gaussian-dropout, bernoulli-dropconnect, "
            "gaussian-dropconnect, spike-and-slab, or none."
        ),
    ] = None,
    rate: Annotated[float | None, Option(help="The drop rate.")] = None,
    noise_from: Annotated[
        str | None, Option(metavar="LAYER", help="The first noisy layer.")
    ] = None,
    freeze: Annotated[
        bool, Option("--freeze", help="Train only the head on a backbone's cached features.")
    ] = False,
    earlier_run: Annotated[
        Path | None,
        Option("--from", envvar="DEMUR_TRAIN_FROM", metavar="DIR", help="Continue from this run."),
    ] = None,
    optimiser: Annotated[
        Literal["muon", "sgd", "adamw"] | None,
        Option(help="Default: the network's own. sgd is plain SGD with momentum."),
    ] = None,
    epochs: Annotated[int | None, Option(min=1)] = None,
    training_images: Annotated[
        int | None, Option(min=2, help="Learn from no more than these, taken at random.")
    ] = None,
    batch_size: Annotated[int | None, Option(min=2)] = None,
    augment: Annotated[
        str | None,
        Option(help="Any of flip,upend,turn,shift,zoom,light,erase,noise; or none."),
    ] = None,
    seed: Annotated[int, Option(min=0, max=2**32)] = 0,
    samples: Annotated[
        int | None,
        Option(min=2, max=1_000, help="T, the draws an image. Default: 100, or 16 for masks."),
    ] = None,
    views: ViewsOption = 1,
    members: Annotated[
        int, Option(min=1, max=MOST_MEMBERS, help="Train this many networks, as an ensemble.")
    ] = 1,
    size: Annotated[
        int | None,
        Option(
            min=8,
            max=1024,
            help="The input's or a crop's side. Default: as time allows.",
        ),
    ] = None,
    colour: Annotated[Literal["rgb", "grey"] | None, Option(help="Default: as the images.")] = None,
    resize: Annotated[Resize | None, Option(help="For images that are not square.")] = None,
    intensity_range: Annotated[
        tuple[float, float] | None,
        Option(metavar="BLACK WHITE", help="For files of more than 8 bits. Default: measured."),
    ] = None,
    classes: Annotated[
        str | None, Option(help="Names for the numbered classes of arrays or masks, with commas.")
    ] = None,
    skip_unreadable: SkipUnreadableOption = False,
    int8: Int8Option = False,
    no_images: NoImagesOption = False,
    max_unfamiliar: MaxUnfamiliarOption = None,
    keep_examples: KeepExamplesOption = False,
    sweep_images: SweepImagesOption = 1_000,
    device: DeviceOption = None,
) -> None:
    """Train, export, calibrate and evaluate. After a kill, the same command resumes."""
    from demur_training.extras import require_extra

    require_extra("train")
    from demur.cells import clean_text
    from demur_training.make.retraining.origin import remember_training
    from demur_training.make.training.train import train as train_bundle
    from demur_training.options import TrainOptions

    check_limits(min_dice, tolerance, intensity_range)
    options = TrainOptions(
        data=data,
        out=out,
        normal=data.normal,
        min_dice=min_dice,
        tolerance=tolerance,
        net=net,
        then=then,
        minutes=minutes,
        noise=noise,
        rate=rate,
        noise_from=noise_from,
        freeze=freeze,
        earlier_run=earlier_run,
        optimiser=optimiser,
        epochs=epochs,
        training_images=training_images,
        batch_size=batch_size,
        augment=augment,
        seed=seed,
        samples=samples,
        views=views,
        members=members,
        size=size,
        colour=colour,
        resize=resize,
        intensity_range=intensity_range,
        classes=tuple(filter(None, map(clean_text, classes.split(",")))) if classes else None,
        skip_unreadable=skip_unreadable,
        show_images=not no_images,
        keep_examples=keep_examples,
        int8=int8,
        max_unfamiliar=read_rate(max_unfamiliar) if max_unfamiliar else None,
        sweep_images=sweep_images,
        device=device or "auto",
    )
    metrics = train_bundle(options)
    remember_training(options)
    print_result(out, metrics, can_be_served=noise != "none" or members > 1)
