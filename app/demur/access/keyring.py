"""The keys that a running service accepts, held in memory so that a request costs no query."""

import functools
import ipaddress
import threading
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from demur.access import keys
from demur.access.keys import Key
from demur.core.errors import OptionError
from demur.core.settings import Settings
from demur.storage.database import Database

if TYPE_CHECKING:
    from demur.access.provider import Provider

FIRST_KEY_NAME = "admin"
FILE_KEY_NAME = "admin (key file)"
SHORTEST_KEY = 20


@functools.lru_cache(maxsize=64)
def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Keyring:
    def __init__(self, settings: Settings, database: Database) -> None:
        if settings.keys == "off" and settings.admin_key_file:
            raise OptionError("DEMUR_KEYS=off contradicts DEMUR_ADMIN_KEY_FILE; unset one of them.")
        self.provider, self._issuer = _open_provider(settings), settings.oidc_issuer
        self.turned_off = settings.keys == "off"
        self._database = database
        self._exposed = not is_loopback(settings.host)
        self._from_file = [_read(settings.admin_key_file)] if settings.admin_key_file else []
        self._refreshing = threading.Lock()
        self._remember([])

    @property
    def always_required(self) -> bool:
        return not self.turned_off and (self._exposed or bool(self._from_file or self.provider))

    @property
    def required(self) -> bool:
        """Whether callers need a key. Revoking the last key does not turn this off."""
        return self.always_required or (not self.turned_off and bool(self.stored))

    @property
    def lacks_admin(self) -> bool:
        had_one = self._from_file or any(
            key.role == "admin" and not key.part for key in self.stored
        )
        return self.always_required and not (had_one or self.provider)

    def refresh(self) -> None:
        with self._refreshing, self._database.reading() as connection:
            self._remember(keys.read_all(connection))

    def find(self, digest: str | None) -> Key | None:
        return self._live.get(digest or "")

    def find_afresh(self, digest: str) -> Key | None:
        """Read the keys again first, to find one that was made since the last refresh."""
        if self.required:
            self.refresh()
        return self.find(digest)

    def find_by_session(self, token: str) -> Key | None:
        if not self.required:
            return None
        with self._database.reading() as connection:
            digest = keys.session_key_digest(connection, token)
        return None if digest is None else self.find(digest) or self.find_afresh(digest)

    def make_first_key(self) -> str | None:
        """An admin key, if the service is exposed and has never had one."""
        if not self.lacks_admin:
            return None
        try:
            with self._database.writing() as connection:
                secret = keys.create(connection, FIRST_KEY_NAME, "admin")
        except OptionError:  # Another replica has just made it.
            secret = None
        self.refresh()
        return secret

    def _remember(self, stored: list[Key]) -> None:
        self._live = {
            key.digest: key
            for key in stored + self._from_file
            if not key.revoked_at and key.issuer in (None, self._issuer)
        }
        self.stored = stored


def _open_provider(settings: Settings) -> "Provider | None":
    issuer, secret_file = settings.oidc_issuer, settings.oidc_client_secret_file
    if not (issuer or settings.oidc_client_id or secret_file):
        return None
    if not (issuer and settings.oidc_client_id and secret_file):
        raise OptionError(
            "Set all of DEMUR_OIDC_ISSUER, DEMUR_OIDC_CLIENT_ID and "
            "DEMUR_OIDC_CLIENT_SECRET_FILE, or none."
        )
    if settings.keys == "off":
        raise OptionError("DEMUR_KEYS=off contradicts DEMUR_OIDC_ISSUER; unset one of them.")
    address = urlsplit(issuer)
    is_local = address.scheme == "http" and is_loopback(address.hostname or "")
    if not (is_local or (address.scheme == "https" and address.hostname)):
        raise OptionError("DEMUR_OIDC_ISSUER must start with https://, unless it is on loopback.")
    secret = _read_secret(secret_file, "DEMUR_OIDC_CLIENT_SECRET_FILE")
    if not secret:
        raise OptionError(f"DEMUR_OIDC_CLIENT_SECRET_FILE {secret_file} is empty.")
    try:
        from demur.access.provider import Provider
    except ImportError as error:
        raise OptionError(
            "DEMUR_OIDC_ISSUER needs Demur's 'oidc' extra: run pip install \".[oidc]\" in its "
            "checkout.",
            code="missing_extra",
        ) from error
    return Provider(settings, secret)


def _read_secret(path: Path, setting: str) -> str:
    try:
        return path.read_bytes().decode("utf-8-sig", errors="replace").strip()
    except OSError as error:
        raise OptionError(f"Cannot read {setting} {path}: {error.strerror}.") from error


def _read(path: Path) -> Key:
    secret = _read_secret(path, "DEMUR_ADMIN_KEY_FILE")
    if len(secret) < SHORTEST_KEY or not all("!" <= character <= "~" for character in secret):
        raise OptionError(
            f"DEMUR_ADMIN_KEY_FILE must hold one key of {SHORTEST_KEY} or more ASCII characters "
            "with no spaces, such as the output of: openssl rand -hex 32."
        )
    return Key(keys.digest(secret), FILE_KEY_NAME, "admin", created_at=0)
