"""A DICOM receiver as a source: a folder that holds each image before its sender is told so."""

import hashlib
import logging
import re
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from pydicom import uid
from pynetdicom import AE, AllStoragePresentationContexts, VerificationPresentationContexts, evt

from demur.core.errors import OptionError
from demur.core.files import move_durably, write_durably
from demur.images.dicom_codecs import SYNTAXES
from demur.watch.sources import Folder, log

USUAL_PORT = 11_112
SUCCESS, OUT_OF_RESOURCES = 0, 0xA700
# Its sender was told that it had arrived, so there must be time to put the cause right.
SET_ASIDE_SECONDS = 7 * 86_400
# The first that a sender offers is taken, and none must be led to compress with loss.
TRANSFER_SYNTAXES = [
    uid.ExplicitVRLittleEndian,
    *(each for each in uid.UncompressedTransferSyntaxes if each != uid.ExplicitVRLittleEndian),
    uid.RLELossless,
    *sorted(SYNTAXES, key=lambda each: "Lossless" not in each.name or "Lossy" in each.name),
]


class Receiver(Folder):
    shows_whole_files = True

    def __init__(self, spool: Path, callers: Sequence[str]) -> None:
        spool.mkdir(exist_ok=True)
        super().__init__(spool)
        self._draft, self._writing = spool / ".draft", threading.Lock()
        self._draft.unlink(missing_ok=True)
        # It would log the headers of what it receives.
        logging.getLogger("pynetdicom").setLevel(logging.CRITICAL)
        self._entity = AE("DEMUR")
        try:
            self._entity.require_calling_aet = list(callers)
        except ValueError:
            raise OptionError("A --caller is an AE title: up to 16 ASCII characters.") from None
        self._entity.supported_contexts = VerificationPresentationContexts
        for context in AllStoragePresentationContexts:
            kind = context.abstract_syntax
            if kind and "Image Storage" in kind.name:
                self._entity.add_supported_context(kind, list(TRANSFER_SYNTAXES))

    def listen(self, address: str) -> None:
        try:
            parts = urlsplit(address)
            host, port = parts.hostname or "127.0.0.1", parts.port
            server = self._entity.start_server(
                (host, USUAL_PORT if port is None else port),
                block=False,
                evt_handlers=[(evt.EVT_C_STORE, self._store), (evt.EVT_REJECTED, _log_refusal)],
            )
        except (OSError, ValueError) as error:
            raise OptionError(f"Cannot listen at {address}: {error}.") from None
        assert server
        log.info("Receiving DICOM at %s, port %d.", *server.server_address[:2])

    def _store(self, event: evt.Event) -> int:
        content = event.encoded_dataset()
        instance = re.sub(r"[^\d.]", "-", event.file_meta.MediaStorageSOPInstanceUID).strip(".")
        # With the hash, a device that reuses a UID cannot overwrite an image that is waiting.
        name = f"{instance}_{hashlib.sha256(content).hexdigest()[:16]}.dcm"
        try:
            with self._writing:
                write_durably(self._draft, content)
                move_durably(self._draft, self.root / name)
        except OSError as error:
            log.warning("An image was refused, as it could not be kept: %s.", error.strerror)
            return OUT_OF_RESOURCES
        return SUCCESS

    def title(self, name: str) -> str:
        return name.partition("_")[0]

    def release(self, name: str, *, answered: bool) -> None:
        path = self.root / name
        with suppress(FileNotFoundError):
            if answered or path.stat().st_mtime < time.time() - SET_ASIDE_SECONDS:
                path.unlink()

    def close(self) -> None:
        self._entity.shutdown()
        super().close()


def _log_refusal(event: evt.Event) -> None:
    caller = event.assoc.requestor
    log.warning("Refused the caller %r at %s.", caller.ae_title, caller.address)
