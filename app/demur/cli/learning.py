"""`demur init` and `demur retrain`."""

import shlex
import time
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from demur.cli.data_options import OPTION, reads_data
from demur.cli.options import DatabaseOption, DeviceOption, ModelStoreOption, opened

if TYPE_CHECKING:
    from demur_training.data import DataRequest

AS_FOR_TRAINING = "As for `demur train`. Default: as last time."


def init(
    classes: Annotated[
        str, Option(metavar="A,B|FILE", help="The names of the classes; in a file, one a line.")
    ],
    out: Annotated[Path, Option(metavar="DIR", help="The bundle's folder.")],
) -> None:
    """Start with no labels: a model that sends every image to review."""
    from demur_training.graphs.class_names import read_class_names
    from demur_training.make.retraining.untrained import write_untrained

    bundle = write_untrained(out, read_class_names(classes))
    print(f"Wrote {out}, which sends every image to review.")
    store = f"--model-store {shlex.quote(str(out))}"
    print(f"Serve it with: demur serve {store}")
    print("Send it images, answer them from /learning, and press Retrain; or run:")
    print(f"demur retrain {shlex.quote(bundle.name)} {store}")


@reads_data(OPTION)
def retrain(
    name: Annotated[str, Argument(help="The model's name in the store.")],
    data: "DataRequest",
    net: Annotated[str | None, Option(help=AS_FOR_TRAINING)] = None,
    minutes: Annotated[float | None, Option(min=0.01, help=AS_FOR_TRAINING)] = None,
    epochs: Annotated[int | None, Option(min=1, help=AS_FOR_TRAINING)] = None,
    augment: Annotated[str | None, Option(help=AS_FOR_TRAINING)] = None,
    model_store: ModelStoreOption = None,
    database: DatabaseOption = None,
    device: DeviceOption = None,
) -> None:
    """Make the next version from the verdicts, and add it as the challenger.

    Give --data only if the original data has moved, or the bundle does not say where it is.
    """
    from demur.bundles.bundle import Bundle
    from demur.core.errors import DataError
    from demur.core.files import draft_folder
    from demur.core.settings import read_settings
    from demur.models import versions
    from demur.models.discovery import home_of
    from demur.models.loading import open_predictor
    from demur.models.versions import writing_to
    from demur.monitor.retraining import read_attempts
    from demur.review.erasure import were_erased
    from demur.review.retraining import read_verdicts, reorder
    from demur_training.make.retraining import next_version
    from demur_training.make.retraining.origin import Origin

    settings = read_settings(model_store=model_store, device=device)
    old = versions.in_service(name, settings)
    flags = {"net": net, "minutes": minutes, "epochs": epochs, "augment": augment}
    origin, home = Origin.of(old).with_flags(old, data, flags), home_of(name, settings)
    with ExitStack() as stack:
        store = stack.enter_context(opened(database))
        with writing_to(home, settings):
            work = stack.enter_context(draft_folder(home))
        began_at = time.time()
        verdicts = read_verdicts(
            store, old, origin.fair_since, read_attempts(store, name, settings)
        )
        next_version.retrain(old, origin, verdicts, work / name, settings)
        with store.reading() as connection:
            if were_erased(connection, [each.case for each in verdicts.examples], began_at):
                raise DataError("A case that it used was erased meanwhile; retrain again.")
        note = f"Retrained from {old.version} with {len(verdicts.examples):,} verdicts."
        added = versions.add_version(name, work / name, settings, note=note)
        new = Bundle.open(work / name)
        print(f"Version {added.number} of {name} ({new.version}) is the challenger.", flush=True)
        if new.version != old.version and verdicts.waiting:
            judged = reorder(store, name, open_predictor(new, settings, require_noise=False))
            print(f"It has put {judged:,} waiting cases in the order of what would teach it most.")
        print(*next_version.outlook(old, new), sep="\n")
