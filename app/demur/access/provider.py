"""OpenID Connect's authorization code flow. The provider is only called while someone signs in."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from authlib.common.errors import AuthlibBaseError
from authlib.integrations.starlette_client import OAuth
from httpx2 import HTTPError
from joserfc.errors import JoseError

from demur.access.accounts import NAMING_CLAIMS, Claims, values_of
from demur.core.errors import DemurError
from demur.core.settings import Settings

PATIENCE_SECONDS = 10

log = logging.getLogger("demur")


class Provider:
    def __init__(self, settings: Settings, client_secret: str) -> None:
        issuer = str(settings.oidc_issuer)
        self._needed = list(filter(None, (settings.oidc_roles_claim, settings.oidc_tags_claim)))
        self._client = OAuth().register(
            "provider",
            client_id=settings.oidc_client_id,
            client_secret=client_secret,
            issuer=issuer,
            server_metadata_url=f"{issuer.rstrip('/')}/.well-known/openid-configuration",
            client_kwargs={
                "scope": " ".join(dict.fromkeys(["openid", *settings.oidc_scopes.split()])),
                "code_challenge_method": "S256",
                "timeout": PATIENCE_SECONDS,
            },
        )

    async def begin(self, redirect_uri: str, *, afresh: bool) -> dict[str, str]:
        """Return the provider's `url`, and a new `state`, `nonce` and `code_verifier`.

        With `afresh`, the provider is to ask who it is even if it remembers someone.
        """
        prompt = {"prompt": "login"} if afresh else {}
        with _as_one_error():
            return await self._client.create_authorization_url(redirect_uri, **prompt)

    async def finish(self, code: str, redirect_uri: str, code_verifier: str, nonce: str) -> Claims:
        """Return the claims of whoever signed in, once the ID token has passed every check."""
        client = self._client
        with _as_one_error():
            token = await client.fetch_access_token(
                redirect_uri, code=code, code_verifier=code_verifier
            )
            claims = await client.parse_id_token(token, nonce)
            if claims is None:
                raise ValueError("the reply has no ID token")
            is_named = any(values_of(claims, name) for name in NAMING_CLAIMS)
            is_whole = is_named and all(values_of(claims, name) for name in self._needed)
            if is_whole or "userinfo_endpoint" not in client.server_metadata:
                return claims
            # Some providers keep the ID token small. Authlib checks that the subject is the same.
            token["userinfo"] = claims
            return {**await client.userinfo(token=token), **claims}


@contextmanager
def _as_one_error() -> Iterator[None]:
    try:
        yield
    except (AuthlibBaseError, HTTPError, JoseError, ValueError) as error:
        # The cause may name hosts, so it is for the log alone.
        log.warning("A sign-in at DEMUR_OIDC_ISSUER failed: %s: %s", type(error).__name__, error)
        raise DemurError(
            "Your organisation's sign-in cannot be reached, or did not confirm who you are. Try "
            "again; the service's log has the cause.",
            code="sign_in_failed",
        ) from error
