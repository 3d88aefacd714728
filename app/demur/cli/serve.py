"""`demur serve`."""

import logging
import socket
from typing import Annotated

from typer import Option

from demur.cli.options import DatabaseOption, DeviceOption, ModelStoreOption
from demur.core.errors import OptionError
from demur.core.logs import configure_logs
from demur.core.settings import read_settings
from demur.models.model_store import ModelStore

log = logging.getLogger("demur")


def serve(
    model_store: ModelStoreOption = None,
    host: Annotated[str | None, Option(envvar="DEMUR_HOST", help="Default: 127.0.0.1.")] = None,
    port: Annotated[int | None, Option(envvar="DEMUR_PORT", help="Default: 8000.")] = None,
    device: DeviceOption = None,
    database: DatabaseOption = None,
    workers: Annotated[
        int | None, Option(envvar="DEMUR_WORKERS", help="Processes. Default: 1.")
    ] = None,
) -> None:
    """Serve every bundle in the store, over HTTP and in the browser."""
    from demur.http.server import answering_meanwhile, run_alone, run_workers
    from demur.serving.stored_state import StoredState

    settings = read_settings(
        model_store=model_store,
        host=host,
        port=port,
        device=device,
        database=database,
        workers=workers,
    )
    configure_logs(settings.log_format)
    # Loading and binding here makes each failure one clear line, not a traceback from uvicorn.
    with _listen(settings.host, settings.port) as listener:
        with answering_meanwhile(settings, listener) as starting:
            starting.announce("checking the models")
            store = ModelStore(settings)
            starting.announce("bringing the database up to date")
            review = StoredState(settings)
        for name, model in store.predictors.items():
            log.info("Model %s (%s) runs on %s.", name, model.bundle.version, model.source.provider)
        if review.stores:
            log.info("Cases are kept in %s.", review.database.name)
        else:
            log.info("Storage is off: referrals are flagged, and no case is kept.")
        if review.keyring.turned_off:
            log.warning("Keys are off: whoever can reach this port can do everything.")
        shown = f"[{settings.host}]" if listener.family == socket.AF_INET6 else settings.host
        log.info("Demur is at http://%s:%d", shown, listener.getsockname()[1])
        if settings.workers == 1:
            run_alone(settings, store, review, listener)
            return
        # Each worker opens its own.
        review.database.close()
        del store, model
        run_workers(settings, listener)


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        cause = str(error.strerror).split(" (")[0]
        raise OptionError(f"Cannot listen on {host} port {port}: {cause}.") from error
