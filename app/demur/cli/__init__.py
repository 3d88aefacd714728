"""The `demur` command. Each command imports what it needs when it runs, to start quickly."""

import io
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from demur.cli import (
    backup,
    calibrate,
    cases,
    doctor,
    evaluate,
    importing,
    inspect,
    keys,
    learning,
    models,
    predict,
    serve,
    train,
    tune,
    watch,
)
from demur.cli.help import CommandWithHeadings
from demur.core.errors import DemurError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    serve.serve,
    predict.predict,
    watch.watch,
    inspect.inspect,
    learning.init,
    train.train,
    learning.retrain,
    calibrate.calibrate,
    evaluate.evaluate,
    evaluate.compare,
    tune.tune,
    backup.backup,
    backup.restore,
    doctor.doctor,
):
    app.command(cls=CommandWithHeadings)(command)
app.command("import", cls=CommandWithHeadings)(importing.import_model)
app.add_typer(models.app, name="models")
app.add_typer(keys.app, name="keys")
app.add_typer(cases.app, name="cases")


def _print_version(asked: bool) -> None:
    if asked:
        print(version("demur"))
        raise typer.Exit


@app.callback()
def _demur(
    _: Annotated[
        bool,
        typer.Option(
            "--version",
            callback=_print_version,
            allow_from_autoenv=False,
            help="Print the version.",
        ),
    ] = False,
) -> None:
    """Classify images with a Bayesian CNN, and refer the doubtful ones to a person."""


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A class name that the terminal cannot show must not end a long run.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        # Gives every option a variable, such as DEMUR_TRAIN_EPOCHS, unless it names its own.
        app(arguments, prog_name="demur", auto_envvar_prefix="DEMUR")
    except DemurError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        place = f": {error.filename}" if error.filename else ""
        sys.exit(f"Error: {error.strerror or error}{place}.")
