"""The service's log, as text for a person or as one JSON object a line."""

import json
import logging
import warnings
from contextvars import ContextVar
from datetime import UTC, datetime

REQUEST_ID: ContextVar[str | None] = ContextVar("request_id", default=None)
# They quote from uploads, or give a webhook's address, which may hold a token.
SILENCED = ("httpx", "imagecodecs", "PIL", "pydicom", "python_multipart", "tifffile")


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        request_id = REQUEST_ID.get()
        if request_id:
            line["request_id"] = request_id
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


class TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        request_id = REQUEST_ID.get()
        return f"{record.levelname}: {record.message}{f' [{request_id}]' if request_id else ''}"


def configure_logs(log_format: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if log_format == "json" else TextFormatter())
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("demur").setLevel(logging.INFO)
    for name in SILENCED:
        logging.getLogger(name).setLevel(logging.CRITICAL)
    # Decoders warn of what is wrong with an upload, and its sender has been told already.
    warnings.filterwarnings("ignore", module=f"({'|'.join(SILENCED)})")
