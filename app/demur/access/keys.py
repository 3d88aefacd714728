"""Keys and sign-ins. Both are long random strings, so a plain SHA-256 is enough to store them."""

import hashlib
import secrets
import time
from dataclasses import dataclass
from typing import Literal

from sqlalchemy import (
    Column,
    Connection,
    Double,
    Index,
    Table,
    Text,
    delete,
    insert,
    select,
    text,
    update,
)

from demur.core.errors import NotFoundError, OptionError
from demur.core.tags import describe_part
from demur.storage.database import insert_into
from demur.storage.events import DEMUR, record_event
from demur.storage.schema import Id, metadata, only_where

Role = Literal["predict", "review", "admin"]
NAME_LENGTH = 64
# Every account's name holds it, and no key's.
ACCOUNT_MARK = "(account "
KEY_CREATED, KEY_CHANGED, KEY_REVOKED = "key.created", "key.changed", "key.revoked"
SESSION_SECONDS = 12 * 3_600

NOT_REVOKED = text("revoked_at IS NULL")

keys = Table(
    "keys",
    metadata,
    Column("digest", Id, primary_key=True),
    Column("name", Text, nullable=False),
    Column("role", Text, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("revoked_at", Double),
    Column("part", Text, nullable=False, server_default=""),
    Column("issuer", Text),
    Column("subject", Text),
    Index("keys_by_name", "name", unique=True, **only_where(NOT_REVOKED)),
)

sessions = Table(
    "sessions",
    metadata,
    Column("digest", Id, primary_key=True),
    Column("key_digest", Id, nullable=False),
    Column("expires_at", Double, nullable=False),
)


@dataclass(frozen=True)
class Key:
    digest: str
    name: str
    role: Role
    created_at: float
    revoked_at: float | None = None
    # The tags that it is limited to, as `core/tags.py` writes them.
    part: str = ""
    # Set for an account: who vouches for it, and its id there.
    issuer: str | None = None
    subject: str | None = None


@dataclass(frozen=True)
class Caller:
    name: str
    role: Role
    # `open`: the service asks for no key.
    by: Literal["key", "session", "open"]
    # The caller sees only the images that have all these tags.
    limit: str = ""

    @property
    def manages_models(self) -> bool:
        """A model's versions and classes are those of every site."""
        return self.role == "admin" and not self.limit

    def may(self, *roles: Role) -> bool:
        return self.role == "admin" or self.role in roles


def digest(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def checked_name(name: str) -> str:
    if not 0 < len(name) <= NAME_LENGTH or not name.isprintable() or name != name.strip():
        raise OptionError(
            f"A name has 1 to {NAME_LENGTH} printable characters, and no space at either end.",
            code="invalid_name",
        )
    return name


def create(
    connection: Connection, name: str, role: Role, part: str = "", *, by: str = DEMUR
) -> str:
    if ACCOUNT_MARK in name.lower():
        raise OptionError(f"Only an account's name may hold '{ACCOUNT_MARK}'.", code="invalid_name")
    secret = f"demur_{secrets.token_urlsafe(32)}"
    key = Key(digest(secret), checked_name(name), role, time.time(), part=part)
    statement = insert_into(connection.dialect.name, keys).on_conflict_do_nothing()
    if connection.scalar(statement.returning(keys.c.name), vars(key)) is None:
        raise OptionError(f"There is already a key named '{name}'.", code="name_taken")
    log_key(connection, by, KEY_CREATED, key)
    return secret


def log_key(connection: Connection, by: str, action: str, key: Key) -> None:
    limit = f", limited to {describe_part(key.part)}" if key.part else ""
    summary = f"{key.name}, with the role {key.role}{limit}."
    record_event(connection, by, action, details={"key": key.name, "summary": summary})


def revoke(connection: Connection, name: str, *, by: str = DEMUR) -> Key:
    live = select(keys).where(keys.c.name == checked_name(name), NOT_REVOKED)
    row = connection.execute(live).first()
    if row is None:
        raise NotFoundError(f"There is no key named '{name}' to revoke.", code="unknown_key")
    withdraw(connection, row.digest, by=by)
    return Key(*row)


def withdraw(connection: Connection, key_digest: str, *, by: str = DEMUR) -> None:
    """The sessions go too, or they would be back with an account's next sign-in."""
    live = update(keys).where(keys.c.digest == key_digest, NOT_REVOKED)
    for row in connection.execute(live.values(revoked_at=time.time()).returning(keys)).all():
        log_key(connection, by, KEY_REVOKED, Key(**row._mapping))
    connection.execute(delete(sessions).where(sessions.c.key_digest == key_digest))


def read_all(connection: Connection) -> list[Key]:
    return [Key(*row) for row in connection.execute(select(keys).order_by(keys.c.created_at))]


def start_session(connection: Connection, key: Key) -> str:
    token, expires_at = secrets.token_urlsafe(32), time.time() + SESSION_SECONDS
    row = {"digest": digest(token), "key_digest": key.digest, "expires_at": expires_at}
    connection.execute(insert(sessions), row)
    return token


def session_key_digest(connection: Connection, token: str) -> str | None:
    live = (sessions.c.digest == digest(token)) & (sessions.c.expires_at > time.time())
    found: str | None = connection.scalar(select(sessions.c.key_digest).where(live))
    return found


def end_session(connection: Connection, token: str) -> None:
    connection.execute(delete(sessions).where(sessions.c.digest == digest(token)))
