"""Handing a model's verdicts to retraining."""

import json
from pathlib import Path

from sqlalchemy import Connection, select

from demur.bundles.bundle import Bundle
from demur.monitor.shift import find_shift
from demur.monitor.streams import read_streams
from demur.review import added_classes, claims
from demur.review.arrivals import GIVEN_DRAWS
from demur.review.attachments import read_attachment
from demur.review.fair_sample import fair_cases
from demur.review.tables import cases, originals
from demur.schemas.learning import Example, Verdicts


def read_verdicts(
    connection: Connection, bundle: Bundle, fair_since: float, folder: Path
) -> Verdicts:
    """`bundle` is the version in service. The images are written to `folder`."""
    shift, changed_by = find_shift(connection, bundle)
    since = max(fair_since, changed_by)
    fair = fair_cases(connection, bundle.name, since)
    manifest = bundle.manifest
    alike = [
        stream.id
        for stream in read_streams(connection).values()
        if stream.shares_truths_with(manifest.task, manifest.classes)
    ]
    answered = select(cases).where(
        cases.c.model == bundle.name,
        cases.c.stream_id.in_(alike),
        cases.c.outcome.in_(["label", "none_of_these"]),
    )
    read = _write_image if manifest.takes_images else _read_scores
    examples = [
        Example(
            case.id,
            case.label,
            case.group_name,
            kept_apart=case.worth is None and case.created_at > since,
            fair=case.id in fair,
            given=given,
            value=case.value,
            mask=case.mask_sha256 and read_attachment(connection, case.id, case.mask_sha256),
        )
        for case in connection.execute(answered.order_by(cases.c.id)).all()
        if (given := read(connection, case.id, bundle, folder))
    ]
    waiting = claims.waiting(connection, bundle.name).open
    return Verdicts(examples, added_classes.read(connection, bundle.name), waiting, shift, since)


def _write_image(connection: Connection, case: str, _: Bundle, folder: Path) -> Path | None:
    if not (image := connection.scalar(select(originals.c.image).filter_by(case_id=case))):
        return None
    (folder / case).write_bytes(image)
    return folder / case


def _read_scores(
    connection: Connection, case: str, bundle: Bundle, _: Path
) -> list[list[float]] | None:
    """None if they are of another version, or are not as many draws as its policies are for."""
    text = connection.scalar(select(originals.c.assessment).filter_by(case_id=case))
    stored, manifest = json.loads(text or "null"), bundle.manifest
    if not stored or stored["model"]["version"] != bundle.version:
        return None
    rows = [stored["probabilities"]]
    if draws := stored.get(GIVEN_DRAWS):
        rows = [dict(zip(draws["classes"], row, strict=True)) for row in draws["values"]]
    if len(rows) != manifest.samples:
        return None
    return [[row[name] for name in manifest.classes] for row in rows]
