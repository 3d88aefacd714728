"""Making a release's database, and keeping it in three forms."""

import base64
import gzip
import re
import secrets
import sqlite3
import subprocess
from contextlib import closing
from datetime import UTC, datetime, timedelta

import time_machine

from tests.releases.making_traffic import use_the_service
from tests.releases.running import demur, environment
from tests.support import postgres

ROLES = {"root": "admin", "line-4": "predict", "ana": "review", "ben": "review", "gone": "review"}
DEFAULT_MODEL = "colours"


def write_database(release, scratch):
    """Serves `scratch/models`, which gains versions. Returns the facts for `release.json`."""
    live = scratch / "live.sqlite3"
    # On the hour, so that no test runs into the next hour of the monitor's timeline.
    start = datetime.now(UTC).replace(hour=9, minute=0, second=0) - timedelta(days=4)
    with (
        time_machine.travel(start) as clock,
        environment(
            DEMUR_MODEL_STORE=scratch / "models",
            DEMUR_DEFAULT_MODEL=DEFAULT_MODEL,
            DEMUR_DATABASE=f"sqlite:///{live}",
        ),
    ):
        known = make_secrets()
        facts = use_the_service(release, scratch, known, clock)
        backup = scratch / "database.backup"
        demur("backup", backup)
        # By then each unsent webhook is due again.
        frozen_at = datetime.now(UTC) + timedelta(hours=2)

    compact = scratch / "database.sqlite3"
    with closing(sqlite3.connect(live)) as connection:
        connection.execute("VACUUM INTO ?", [str(compact)])
    for file in (compact, backup):
        (release / f"{file.name}.gz").write_bytes(gzip.compress(file.read_bytes(), mtime=0))
    dump_through_postgresql(backup, release / "database.postgresql.sql")
    moment = frozen_at.isoformat(timespec="seconds")
    return {"frozen_at": moment, "default_model": DEFAULT_MODEL, "secrets": known} | facts


def make_secrets():
    keys = {
        name: demur("keys", "create", name, "--role", role).strip() for name, role in ROLES.items()
    }
    demur("keys", "revoke", "gone")
    return {"keys": keys, "webhook": "whsec_" + base64.b64encode(secrets.token_bytes(32)).decode()}


def dump_through_postgresql(backup, file):
    """Plain SQL that names no schema and needs no psql, so that any driver can load it anywhere."""
    with postgres.cluster() as cluster:
        url = f"postgresql://demur@127.0.0.1:{cluster.port}/postgres"
        demur("restore", backup, "--database", url)
        options = ["--column-inserts", "--rows-per-insert=1000", "--no-owner", "--no-privileges"]
        command = [postgres.find_programs() / "pg_dump", *options, url]
        dump = subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stdout
    noise = ("--", "\\", "SET ", "SELECT pg_catalog.set_config")
    lines = [line for line in dump.splitlines() if line and not line.startswith(noise)]
    file.write_text(re.sub(r"\bpublic\.", "", "\n".join(lines)) + "\n", encoding="utf-8")
