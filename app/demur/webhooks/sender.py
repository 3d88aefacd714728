"""Delivering the outbox, signed as the Standard Webhooks specification says."""

import asyncio
import base64
import logging
from datetime import UTC, datetime

import httpx
import standardwebhooks

from demur.errors import OptionError
from demur.settings import Settings
from demur.storage.deadlines import DatabaseThreads
from demur.webhooks.outbox import Message, Outbox

AT_ONCE = 16
TIMEOUT_SECONDS = 15
SECRET_BYTES = range(24, 65)

log = logging.getLogger("demur")


class WebhookSender:
    def __init__(self, settings: Settings, outbox: Outbox, threads: DatabaseThreads) -> None:
        self._url = str(settings.webhook_url)
        self._signer = standardwebhooks.Webhook(_secret(settings))
        self._outbox, self._threads = outbox, threads
        self._client = httpx.AsyncClient(timeout=None)

    async def deliver(self) -> bool:
        """Send some of what is due, and say whether to go straight on."""
        messages = await self._threads.run(
            lambda: self._outbox.take_due(AT_ONCE, 2 * TIMEOUT_SECONDS)
        )
        if not messages:
            return False
        failures = await asyncio.gather(*map(self._send, messages))
        await self._threads.run(lambda: self._outbox.settle(messages, failures))
        if failed := [failure for failure in failures if failure]:
            log.warning("%d webhook messages will be tried again: %s", len(failed), failed[0])
        return not failed

    async def close(self) -> None:
        await self._client.aclose()

    async def _send(self, message: Message) -> str | None:
        """Send one message. Return why it failed, or None if it was delivered."""
        message_id, now = f"msg_{message.id}", datetime.now(UTC)
        headers = {
            "content-type": "application/json",
            "webhook-id": message_id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": self._signer.sign(message_id, now, message.body),
        }
        # Streamed, so that the receiver's body is never read.
        request = self._client.stream("POST", self._url, content=message.body, headers=headers)
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS), request as response:
                status = response.status_code
        except TimeoutError:
            return f"The receiver did not answer in {TIMEOUT_SECONDS} seconds."
        except httpx.HTTPError as error:
            return f"The receiver could not be reached ({type(error).__name__})."
        return None if 200 <= status < 300 else f"The receiver answered with status {status}."


def _secret(settings: Settings) -> bytes:
    # The library would skip characters that are not base64, and so accept a mistyped secret.
    given = settings.webhook_secret.get_secret_value() if settings.webhook_secret else ""
    encoded = given.strip().removeprefix("whsec_").rstrip("=")
    try:
        secret = base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
    except ValueError:
        secret = b""
    if len(secret) not in SECRET_BYTES:
        raise OptionError(
            "A webhook needs DEMUR_WEBHOOK_SECRET: 'whsec_' and 24 to 64 random bytes in base64, "
            "such as whsec_$(openssl rand -base64 32)."
        )
    return secret
