"""DATA and the flags that say how to read it, for every command that takes labelled images."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, Literal

from typer import Argument, Option

from demur.tasks import TaskName

Command = Callable[..., None]

LAYOUTS = ("folders", "table", "masks", "coco", "yolo", "labelme", "cvat", "voc-boxes")
DATA_HELP = (
    "Labelled images: a folder, a zip or tar archive, a table (CSV, text, JSON, workbook, "
    "Parquet), MedMNIST .npz, MNIST IDX, CIFAR-10, or 'cifar10' to download that."
)
SEVERAL = Annotated[list[str], Argument(metavar="DATA...", help=f"{DATA_HELP} Several are joined.")]
ONE = Annotated[str, Argument(help=DATA_HELP)]
OPTION = Annotated[
    list[str] | None, Option("--data", metavar="DATA", help=f"{DATA_HELP} Repeat it to join more.")
]
FLAGS = {
    "layout": ("NAME", f"Of two that fit: {', '.join(LAYOUTS)}."),
    "path_column": ("COLUMN", "The table's column of files, by name or by number from 1."),
    "label_column": ("COLUMN", "The column of labels, or several as A,B; or folder1, folder2..."),
    "group_column": ("COLUMN", "What must stay in one split, such as the patient; or none."),
    "study_column": ("COLUMN", "Images that get one answer together, such as a part's; or none."),
    "combine": (
        "any|mean",
        "How a study's images are joined. any:CLASS names the class of good ones.",
    ),
    "split_column": ("COLUMN", "The column of splits; none ignores all the data's own splits."),
    "images": ("DIR", "The folder or archive that holds a table's images."),
    "encoding": ("NAME", "Of a text table, such as windows-1250. Default: detected."),
    "masks": ("DIR|SUFFIX", "The masks' folder, or what their names end in. Default: detected."),
    "ignore_value": ("VALUES", "Mask values, colours or classes whose pixels do not count; none."),
    "legend": ("FILE", "Names the masks' classes, in order or by value or colour."),
    "mask_orientation": ("upright|stored", "How images that EXIF turns were shown when masked."),
    "mask_values": ("classes|objects", "With objects, all values but 0 are one class."),
    "normal": ("CLASS", "The class of good parts. All other labels are one class of defects."),
    "decimal": ("point|comma", "The decimal mark of a table's values. Default: detected."),
}
CHOICES = {
    "layout": Literal[LAYOUTS],
    "mask_orientation": Literal["upright", "stored"],
    "mask_values": Literal["classes", "objects"],
    "decimal": Literal["point", "comma"],
}
TagColumnOption = Annotated[
    list[str] | None,
    Option(
        metavar="NAME",
        help="Certify each value of this column by itself, such as each site. Repeatable; or none. "
        "Default: the bundle's own.",
    ),
]
AllowOddOption = Annotated[
    bool, Option("--allow-odd-data", help="Go on with data that seems too good or odd to be true.")
]
TaskOption = Annotated[
    TaskName | None,
    Option(help="A class, a mask, a number or findings an image. Default: what DATA plainly has."),
]


def reads_data(form: Any = SEVERAL) -> Callable[[Command], Command]:
    """Give a command DATA and its flags, and hand it all of them as one `DataRequest`, `data`.

    `form` is how DATA is written: SEVERAL arguments, ONE argument, or as an OPTION, in which case
    `data.paths` may be empty. A flag that the command declares itself is left to it. Its
    `task`, if it has one, is in the request too.
    """

    def decorate(command: Command) -> Command:
        own = inspect.signature(command).parameters
        flags = [name for name in FLAGS if name not in own]

        @functools.wraps(command)
        def run(data: str | list[str] | None, **arguments: Any) -> None:
            from demur_training.data import DataRequest

            given = {name: arguments.pop(name) for name in (*flags, "allow_odd_data")}
            given["tag_column"] = tuple(arguments.pop("tag_column") or ())
            paths = (data,) if isinstance(data, str) else tuple(data or ())
            command(data=DataRequest(paths, task=arguments.get("task"), **given), **arguments)

        data = own["data"].replace(annotation=form)
        data = data.replace(default=None) if form is OPTION else data
        parameters = [data if name == "data" else parameter for name, parameter in own.items()]
        kind = inspect.Parameter.KEYWORD_ONLY
        for name in flags:
            metavar, text = FLAGS[name]
            value: Any = CHOICES.get(name, str)
            option = Annotated[value | None, Option(metavar=metavar, help=text)]
            parameters.append(inspect.Parameter(name, kind, default=None, annotation=option))
        parameters += [
            inspect.Parameter("tag_column", kind, default=None, annotation=TagColumnOption),
            inspect.Parameter("allow_odd_data", kind, default=False, annotation=AllowOddOption),
        ]
        # Typer reads both.
        vars(run)["__signature__"] = inspect.Signature(parameters)
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate
