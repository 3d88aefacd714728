"""The service as a Ray Serve deployment."""

import ray
from fastapi import FastAPI
from ray import serve

from demur.core.errors import OptionError
from demur.core.logs import configure_logs
from demur.core.settings import Settings, read_settings
from demur.http.app import create_app
from demur.storage.database import database_url

# Ray's default of 5 would leave the model too few images to batch.
REQUESTS_PER_REPLICA = 64


def build(arguments: dict[str, object]) -> serve.Application:
    unknown = arguments.keys() - Settings.model_fields.keys()
    if unknown:
        raise OptionError(f"There is no setting '{min(unknown)}'.")

    # Ray pickles this function and not the app, so models and connections are made on the replica.
    def make_app() -> FastAPI:
        return _replica_app(arguments)

    deployment = serve.deployment(
        name="Demur", max_ongoing_requests=REQUESTS_PER_REPLICA, graceful_shutdown_timeout_s=40
    )(serve.ingress(make_app)())
    bound: serve.Application = deployment.bind()
    return bound


def _replica_app(arguments: dict[str, object]) -> FastAPI:
    settings = read_settings(**arguments)
    if settings.storage == "on" and database_url(settings).drivername == "sqlite":
        raise OptionError(
            "On Ray, cases in SQLite would be lost with their node: set DEMUR_DATABASE to "
            "PostgreSQL, or DEMUR_STORAGE=off."
        )
    configure_logs(settings.log_format)
    cores = int(ray.get_runtime_context().get_assigned_resources().get("CPU", 1))
    # Ray's proxy decides who can connect, so a replica must assume that anyone can.
    own = {"host": "0.0.0.0", "threads": settings.threads or max(1, cores)}
    app = create_app(settings.model_copy(update=own))
    app.state.service.metrics.replica = serve.get_replica_context().replica_id.unique_id
    return app
