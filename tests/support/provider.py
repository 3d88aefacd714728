"""Glewlwyd, a real OpenID Connect provider, on loopback. `.ci/run` unpacks it."""

import json
import os
import secrets
import shutil
import sqlite3
import subprocess
import tempfile
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import httpx
import pytest
from joserfc.jwk import RSAKey

from tests.support.postgres import free_port
from tests.support.review import eventually

ROOT = Path(__file__).parents[2] / ".venv/glewlwyd"
PAGES = Path("/usr/share/glewlwyd")
PASSWORD = "only for this test"
CONFIGURATION = """
port={port}
bind_address="127.0.0.1"
external_url="{url}"
login_url="login.html"
api_prefix="api"
static_files_path="{folder}/pages/"
static_files_mime_types=(
  {{extension=".html"; mime_type="text/html"}}, {{extension=".css"; mime_type="text/css"}},
  {{extension=".js"; mime_type="text/javascript"}},
  {{extension=".json"; mime_type="application/json"}}
)
log_mode="console"
log_level="ERROR"
cookie_secure=0
admin_scope="g_admin"
profile_scope="g_profile"
user_module_path="{modules}/user"
client_module_path="{modules}/client"
user_auth_scheme_module_path="{modules}/scheme"
plugin_module_path="{modules}/plugin"
hash_algorithm="SHA512"
database={{type="sqlite3"; path="{folder}/database"}}
"""


class Provider:
    def __init__(self, url, admin, folder):
        self.url, self._admin, self._returns = url, admin, []
        self._secret, secret_file = secrets.token_hex(16), folder / "secret"
        secret_file.write_text(self._secret + "\n")
        self.settings = {
            "oidc_issuer": f"{url}/api/oidc",
            "oidc_client_id": "demur",
            "oidc_client_secret_file": str(secret_file),
            "oidc_scopes": "openid",
            "oidc_tags_claim": "site",
        }

    def _put(self, kind, name, fields):
        is_known = self._admin.get(f"/{kind}/{name}").is_success
        method, path = ("PUT", f"/{kind}/{name}") if is_known else ("POST", f"/{kind}/")
        reply = self._admin.request(method, path, json=fields)
        assert reply.is_success, reply.text

    def switch_on(self):
        key = RSAKey.generate_key(2048)
        claims = [
            {"name": name, "user-property": name, "mandatory": True} for name in ("roles", "site")
        ]
        parameters = {
            "iss": self.settings["oidc_issuer"],
            "jwt-type": "rsa",
            "jwt-key-size": "256",
            "key": key.as_pem(private=True).decode(),
            "cert": key.as_pem(private=False).decode(),
            "jwks-show": True,
            "access-token-duration": 3_600,
            "auth-type-code-enabled": True,
            "auth-type-refresh-enabled": True,
            "pkce-allowed": True,
            "pkce-required": True,
            "name-claim": "mandatory",
            "subject-type": "public",
            "claims": claims,
        }
        self._put(
            "mod/plugin", "oidc", {"module": "oidc", "name": "oidc", "parameters": parameters}
        )

    def allow(self, service):
        self._returns.append(f"{service}/sign-in/callback")
        client = {
            "client_id": "demur",
            "name": "Demur",
            "confidential": True,
            "client_secret": self._secret,
            "token_endpoint_auth_method": ["client_secret_basic"],
            "authorization_type": ["code"],
            "redirect_uri": self._returns,
            "scope": [],
        }
        self._put("client", "demur", client)

    def set_user(self, login, roles, site, name=None):
        user = {"username": login, "name": name or login, "scope": ["openid", "g_profile"]}
        self._put("user", login, user | {"password": PASSWORD, "roles": roles, "site": site})

    def agree(self, login):
        """Sign in and let Demur have the claims, as the provider's own page would."""
        with httpx.Client(base_url=f"{self.url}/api") as person:
            person.post("/auth/", json={"username": login, "password": PASSWORD}).raise_for_status()
            person.put("/auth/grant/demur/", json={"scope": "openid"}).raise_for_status()
            return person.cookies

    def approve(self, address, login):
        """Return where the provider sends the browser back to."""
        with httpx.Client(cookies=self.agree(login)) as person:
            return person.get(f"{address}&g_continue").headers["location"]


def _prepare(folder, root):
    shutil.copytree(
        PAGES / "webapp", folder / "pages", ignore=shutil.ignore_patterns("config.json", "*.map")
    )
    shutil.copy(PAGES / "templates/config.json", folder / "pages")
    schema = root / "usr/share/dbconfig-common/data/glewlwyd/install/sqlite3"
    stored = {"multiple": True, "read": True, "write": True}
    users = {"use-glewlwyd-connection": True, "data-format": {"roles": stored, "site": stored}}
    users["pbkdf2-iterations"] = 1_000
    with closing(sqlite3.connect(folder / "database")) as database, database:
        database.execute("PRAGMA synchronous = OFF")
        database.executescript(schema.read_text())
        database.execute(
            "UPDATE g_user_module_instance SET gumi_parameters = ?", [json.dumps(users)]
        )
        database.execute("UPDATE g_scope SET gs_password_required = 1")


def _has_let_in(admin):
    with suppress(httpx.TransportError):
        # The first account of the new database, as Glewlwyd's manual gives it.
        return admin.post("/auth/", json={"username": "admin", "password": "password"}).is_success
    return False


@contextmanager
def providing():
    root = Path(os.environ.get("GLEWLWYD_ROOT", ROOT))
    if not (root / "usr/bin/glewlwyd").exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Glewlwyd is not unpacked")
    port = free_port()
    url, modules = f"http://127.0.0.1:{port}", root / "usr/lib/glewlwyd"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _prepare(folder, root)
        text = CONFIGURATION.format(port=port, url=url, folder=folder, modules=modules)
        (folder / "configuration").write_text(text)
        command = [root / "usr/bin/glewlwyd", f"--config-file={folder}/configuration"]
        with (
            subprocess.Popen(command) as process,
            httpx.Client(base_url=f"{url}/api", timeout=60) as admin,
        ):
            try:
                eventually(lambda: _has_let_in(admin))
                provider = Provider(url, admin, folder)
                provider.switch_on()
                yield provider
            finally:
                process.kill()
