"""Connections to PostgreSQL that keep the caller's deadline, even if the server is frozen."""

from typing import Any

import psycopg
from psycopg.abc import RV, PQGen
from psycopg.pq import TransactionStatus
from sqlalchemy import URL, Engine, create_engine, event

from demur.storage.deadlines import require_time_left, seconds_left

# The wait past the deadline, so that the server's own timeouts have run out first.
LATE_SECONDS = 0.5


class _Connection(psycopg.Connection[Any]):
    def wait(self, gen: PQGen[RV], interval: float = 0.1, timeout: float | None = None) -> RV:
        """Every exchange with the server passes here. A frozen server's kernel keeps the
        connection alive, so no setting of TCP would end the wait."""
        left = seconds_left()
        if left is not None:
            timeout = left + LATE_SECONDS
        try:
            return super().wait(gen, interval, timeout)
        except psycopg.OperationalError:
            if seconds_left() == 0 and self.pgconn.transaction_status == TransactionStatus.ACTIVE:
                self.pgconn.finish()
            raise


def open_engine(url: URL) -> Engine:
    engine = create_engine(
        url, pool_pre_ping=True, hide_parameters=True, isolation_level="READ COMMITTED"
    )

    @event.listens_for(engine, "do_connect")
    def connect(_dialect: object, _record: object, args: Any, options: Any) -> _Connection:
        require_time_left()
        return _Connection.connect(*args, **options)

    return engine
