"""Delivering the outbox, signed as the Standard Webhooks specification says."""

import asyncio
import base64
import logging
import time
from datetime import UTC, datetime

import httpx
import standardwebhooks

from demur.core.errors import OptionError
from demur.core.retry_after import seconds_asked_for
from demur.core.settings import Settings
from demur.monitor.webhooks.outbox import Failure, Message, Outbox
from demur.storage.deadlines import DatabaseThreads

AT_ONCE = 16
TIMEOUT_SECONDS = 15
SECRET_BYTES = range(24, 65)
LONGEST_PAUSE_SECONDS = 86_400
GONE = Failure("The receiver answered with status 410, so nothing is sent until Demur restarts.")

log = logging.getLogger("demur")


class WebhookSender:
    def __init__(self, settings: Settings, outbox: Outbox, threads: DatabaseThreads) -> None:
        self._url = str(settings.webhook_url)
        given = settings.webhook_secret.get_secret_value() if settings.webhook_secret else ""
        # While a secret is being replaced, each message is signed with both.
        secrets = given.replace(",", " ").split() or [""]
        self._signers = [standardwebhooks.Webhook(_decoded(secret)) for secret in secrets]
        self._outbox, self._threads = outbox, threads
        self._client = httpx.AsyncClient(timeout=None)
        # The receiver's wish to be left alone. Messages fail with it meanwhile, without being sent.
        self._refusal = Failure("")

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
            log.warning("%d webhook messages were not delivered: %s", len(failed), failed[0].reason)
        return not failed

    async def close(self) -> None:
        await self._client.aclose()

    async def _send(self, message: Message) -> Failure | None:
        """Send one message. Return why it failed, or None if it was delivered."""
        if self._refusal is GONE or time.time() < self._refusal.not_before:
            return self._refusal
        message_id, now = f"msg_{message.id}", datetime.now(UTC)
        signatures = (signer.sign(message_id, now, message.body) for signer in self._signers)
        headers = {
            "content-type": "application/json",
            "webhook-id": message_id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": " ".join(signatures),
        }
        # Streamed, so that the receiver's body is never read.
        request = self._client.stream("POST", self._url, content=message.body, headers=headers)
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS), request as response:
                return None if response.is_success else self._failure(response)
        except TimeoutError:
            return Failure(f"The receiver did not answer in {TIMEOUT_SECONDS} seconds.")
        except httpx.HTTPError as error:
            return Failure(f"The receiver could not be reached ({type(error).__name__}).")

    def _failure(self, response: httpx.Response) -> Failure:
        if response.status_code == httpx.codes.GONE or self._refusal is GONE:
            self._refusal = GONE
        else:
            pause = min(seconds_asked_for(response), LONGEST_PAUSE_SECONDS)
            not_before = max(time.time() + pause, self._refusal.not_before)
            reason = f"The receiver answered with status {response.status_code}."
            self._refusal = Failure(reason, not_before)
        return self._refusal


def _decoded(given: str) -> bytes:
    # The library would skip characters that are not base64, and so accept a mistyped secret.
    encoded = given.removeprefix("whsec_").rstrip("=")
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
