"""`demur import` for a table of scores: a bundle that holds policies, but no network."""

from pathlib import Path

from demur.bundles import MODEL_CARD, TABLE
from demur.core.files import write_atomically
from demur.core.settings import Settings
from demur_training.data import DataRequest, Split
from demur_training.data.dealing import deal_roles
from demur_training.data.history import History
from demur_training.data.scores.dataset import ImportedTable, ScoreSource
from demur_training.data.scores.identity import table_digest
from demur_training.data.scores.table import ScoreTable, read_scores
from demur_training.data.scores.values import Kind, usual_decimals
from demur_training.data.splits import SPLITS
from demur_training.make.finishing import calibrate_and_report
from demur_training.progress import say, warn
from demur_training.reports.metrics import Metrics
from demur_training.reports.model_card import imported_card
from demur_training.writing import refuse_to_overwrite, staging, write_bundle

# Nothing is fitted to the scores, so most rows can certify. Validation rows choose the thresholds
# to test.
SHARES = {Split.VALIDATION: 0.15, Split.CALIBRATION: 0.6, Split.TEST: 0.25}
COARSE_DECIMALS = 3


def import_table(
    request: DataRequest,
    out: Path,
    classes: tuple[str, ...] | None,
    kind: Kind | None,
    seed: int,
    settings: Settings,
) -> Metrics:
    """Write the bundle, and return its evaluation."""
    refuse_to_overwrite(out)
    table = read_scores(request, classes, kind)
    dataset = ScoreSource.of_table(table).load(History.empty(), table.classes)
    roles = deal_roles(dataset, seed, SHARES)
    notes = [*table.notes, *_what_to_send(table)]
    sizes = {split.name.lower(): int((roles == split).sum()) for split in SPLITS if split in roles}
    say(f"Importing {request.name}.")
    for note in notes:
        say(f"  {note}")
    say(f"Splits: {', '.join(f'{name} {count:,}' for name, count in sizes.items())}.")
    say("The promises hold only if the model did not learn from these images.")
    with staging(out) as folder:
        bundle = write_bundle(
            folder,
            {
                TABLE: ImportedTable(values=table.kind, sha256=table_digest(table))
                .model_dump_json()
                .encode()
            },
            classes=table.classes,
            preprocessing=None,
            draws="given",
            noise=(),
            samples=table.probabilities.shape[1],
            seed=seed,
            feature_groups=(),
        )
        History.empty().adding_splits(dataset, roles).write(folder)
        metrics = calibrate_and_report(
            bundle, dataset, roles, settings, sweep_images=0, show_images=False
        )
        card = imported_card(bundle, request.name, notes, metrics, sizes)
        write_atomically(folder / MODEL_CARD, card)
    right = table.probabilities.mean(axis=1).argmax(axis=1) == table.labels
    if right.mean() < 1.2 / len(table.classes):
        warn(f"Only {right.mean():.0%} of the rows are right. Check which class each column is of.")
    return metrics


def _what_to_send(table: ScoreTable) -> list[str]:
    draws, decimals = table.probabilities.shape[1], usual_decimals(table.probabilities[:, 0])
    conditions = {
        "Send /v1/assess the softmax of the logits, or the sigmoid of a single one.": (
            table.kind == "logits"
        ),
        "Send /v1/assess shares between 0 and 1, not percentages.": table.kind == "percentages",
        f"Each image has {draws} draws; the promises hold when as many are sent.": draws > 1,
        f"The probabilities have only {decimals} decimals; the promises hold when those sent are "
        "rounded alike.": 0 < decimals <= COARSE_DECIMALS,
    }
    return [note for note, holds in conditions.items() if holds]
