"""The organisation's accounts. Each is stored as a key that no secret opens, only a sign-in.

So sessions, roles, limits and revoking are the same for both, and no two have the same name.
"""

import json
import time
from collections.abc import Mapping
from typing import Any

from sqlalchemy import Connection, select, update

from demur.access.keys import (
    ACCOUNT_MARK,
    KEY_CHANGED,
    KEY_CREATED,
    NAME_LENGTH,
    Key,
    Role,
    digest,
    keys,
    log_key,
)
from demur.core.errors import ForbiddenError, OptionError
from demur.core.settings import Settings
from demur.core.tags import parse_tags, part_of
from demur.storage.database import insert_into

Claims = Mapping[str, Any]

# The first that an account has counts. A plain `admin` could be that of some other service.
ROLES: dict[str, Role] = {
    "demur-admin": "admin",
    "demur-review": "review",
    "demur-predict": "predict",
}
NAMING_CLAIMS = ("preferred_username", "email", "name")
ALL_TAGS = "*"


def values_of(claims: Claims, name: str) -> list[str]:
    """The texts in a claim. Dots lead into nested ones, unless a claim has that whole name."""
    found: Any = claims
    for step in [name] if name in claims else name.split("."):
        found = found.get(step) if isinstance(found, Mapping) else None
    values = found if isinstance(found, list) else [found]
    return [value for value in values if isinstance(value, str) and value]


def digest_of(claims: Claims) -> str:
    """A secret's digest is hexadecimal, and so never this."""
    return f"account:{_hash_of(claims)}"


def name_of(claims: Claims) -> str:
    """Two people may have one name, and many can choose theirs. The ending tells them apart."""
    names = (name for claim in NAMING_CLAIMS for name in values_of(claims, claim))
    printable = "".join(filter(str.isprintable, next(names, "")))
    ending = f" {ACCOUNT_MARK}{_hash_of(claims)[:8]})"
    return (printable.strip()[: NAME_LENGTH - len(ending)] or "someone") + ending


def _hash_of(claims: Claims) -> str:
    return digest(json.dumps([claims["iss"], claims["sub"]]))


def read_account(claims: Claims, settings: Settings) -> Key:
    """Raises `ForbiddenError`, with what the account lacks, if it is to get nothing."""
    given = values_of(claims, settings.oidc_roles_claim)
    role = next((role for name, role in ROLES.items() if name in given), None)
    if role is None:
        raise ForbiddenError(
            f"Your account has no role here. Ask whoever manages accounts for one of "
            f"{', '.join(ROLES)}, in the claim '{settings.oidc_roles_claim}'."
        )
    part = _read_limit(claims, settings.oidc_tags_claim) if settings.oidc_tags_claim else ""
    identity = {"issuer": claims["iss"], "subject": claims["sub"]}
    return Key(digest_of(claims), name_of(claims), role, time.time(), part=part, **identity)


def _read_limit(claims: Claims, claim: str) -> str:
    """A claim that is missing must not mean every site."""
    values = values_of(claims, claim)
    if values == [ALL_TAGS]:
        return ""
    advice = f"Ask whoever manages accounts to put your tags in the claim '{claim}'."
    if not values:
        raise ForbiddenError(f"Your account does not say which images are yours. {advice}")
    name = claim.rpartition(".")[2]
    try:
        return part_of(parse_tags(value if ":" in value else f"{name}:{value}" for value in values))
    except OptionError as error:
        raise ForbiddenError(f"Your account's tags cannot be used. {error} {advice}") from error


def store(connection: Connection, account: Key) -> Key:
    """It keeps its first name, so that one person never counts as two readers."""
    before = connection.execute(select(keys).filter_by(digest=account.digest)).first()
    insert = insert_into(connection.dialect.name, keys)
    changed = {"role": account.role, "part": account.part, "revoked_at": None}
    connection.execute(insert.on_conflict_do_nothing(), vars(account))
    storing = update(keys).filter_by(digest=account.digest).values(changed).returning(keys)
    stored = Key(**connection.execute(storing).mappings().one())
    if before is None or Key(*before) != stored:
        action = KEY_CREATED if before is None else KEY_CHANGED
        log_key(connection, str(account.issuer), action, stored)
    return stored
