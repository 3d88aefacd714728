"""Every setting of the service, each also read from a `DEMUR_*` variable."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from platformdirs import user_data_path
from pydantic import (
    Field,
    HttpUrl,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    ValidationError,
    field_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from demur.errors import OptionError

Device = Literal["auto", "cpu", "cuda"]
ORIGIN = re.compile(r"https?://(\[[0-9a-f:.]+\]|[a-z0-9._-]+)(:[0-9]+)?")
PATH_PREFIX = re.compile(r"(/[A-Za-z0-9_~-][A-Za-z0-9._~-]*)*")


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="DEMUR_", env_ignore_empty=True, frozen=True)

    model_store: Path | None = None
    versions_dir: Path | None = None
    default_model: str | None = None
    host: str = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65_535)
    device: Device = "auto"
    gpu: int = Field(0, ge=0)
    cuda_graphs: Literal["auto", "off"] = "auto"
    # For trying the GPU's way through the code on a CPU.
    as_on_gpu: bool = False
    threads: PositiveInt | None = None
    workers: PositiveInt = 1
    memory_mb: PositiveFloat = 2_000
    root_path: str = ""
    log_format: Literal["text", "json"] = "text"
    reload_seconds: float = Field(2, ge=0, le=86_400)
    shutdown_seconds: PositiveInt = 30

    max_image_mb: PositiveFloat = 50
    max_megapixels: PositiveFloat = 64
    max_batch_images: PositiveInt = 256
    max_request_mb: PositiveFloat = 200
    max_samples: int = Field(1_000, ge=2)
    max_reply_mb: PositiveFloat = 64
    max_backlog_images: PositiveInt = 512
    max_backlog_mb: PositiveFloat = 1_000
    max_stall_seconds: float = Field(10, gt=0, le=86_400)

    storage: Literal["on", "off"] = "on"
    data_dir: Path | None = None
    database: SecretStr | None = None
    database_seconds: float = Field(8, gt=0, le=3_600)
    audit_rate: float = Field(0.02, ge=0, le=1)
    lease_seconds: float = Field(300, gt=0, le=86_400)
    retention_days: float | None = Field(None, gt=0, le=100_000)
    label_days: float = Field(30, ge=0, le=100_000)
    keep_image_hours: float = Field(0, ge=0, le=100_000)
    webhook_url: HttpUrl | None = None
    webhook_secret: SecretStr | None = None

    keys: Literal["auto", "off"] = "auto"
    admin_key_file: Path | None = None
    allowed_hosts: Annotated[tuple[str, ...], NoDecode] = ()
    cors_origins: Annotated[tuple[str, ...], NoDecode] = ()

    @property
    def data_folder(self) -> Path:
        return (self.data_dir or user_data_path("demur", appauthor=False)).expanduser()

    @field_validator("allowed_hosts", "cors_origins", mode="before")
    @classmethod
    def _split(cls, hosts: object) -> object:
        return hosts.lower().replace(",", " ").split() if isinstance(hosts, str) else hosts

    @field_validator("cors_origins")
    @classmethod
    def _check_origins(cls, origins: tuple[str, ...]) -> tuple[str, ...]:
        # No wildcard: it would show an open service's images to every site that its user visits.
        if not all(ORIGIN.fullmatch(origin) for origin in origins):
            raise ValueError("list each origin as SCHEME://HOST or SCHEME://HOST:PORT")
        return origins

    @field_validator("root_path")
    @classmethod
    def _check_root_path(cls, path: str) -> str:
        if not PATH_PREFIX.fullmatch(path := path.rstrip("/")):
            raise ValueError("expected a plain path, such as /demur")
        return path


def read_settings(**given: Any) -> Settings:
    """The environment's settings, overridden by those given that are not None."""
    try:
        return Settings(**{name: value for name, value in given.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0]) if first["loc"] else "settings"
        raise OptionError(f"Invalid {name} (DEMUR_{name.upper()}): {first['msg']}.") from error
