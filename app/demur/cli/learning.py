"""`demur init` and `demur retrain`."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Option


def init(
    classes: Annotated[
        str, Option(metavar="A,B|FILE", help="The names of the classes; in a file, one a line.")
    ],
    out: Annotated[Path, Option(metavar="DIR", help="The bundle's folder.")],
) -> None:
    """Start with no labels: a model that sends every image to review."""
    from demur_training.importing.class_names import read_class_names
    from demur_training.retraining.untrained import write_untrained

    bundle = write_untrained(out, read_class_names(classes))
    print(f"Wrote {out}, which sends every image to review.")
    print(f"Serve it with: demur serve --model-store {shlex.quote(str(out))}")
    print(f"Send it images, answer them from /learning, and run: demur retrain {bundle.name}")
