"""Every setting of the service, each also read from a `DEMUR_*` variable."""

from pathlib import Path
from typing import Annotated, Any, Literal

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

from demur.engine import Device
from demur.errors import OptionError
from demur.images import ImageLimits


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="DEMUR_", env_ignore_empty=True, frozen=True)

    model_store: Path | None = None
    default_model: str | None = None
    host: str = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65_535)
    device: Device = "auto"
    gpu: int = Field(0, ge=0)
    threads: PositiveInt | None = None

    max_image_mb: PositiveFloat = 50
    max_megapixels: PositiveFloat = 64
    max_batch_images: PositiveInt = 256
    max_request_mb: PositiveFloat = 200
    max_samples: int = Field(1_000, ge=2)
    max_backlog_images: PositiveInt = 512
    max_backlog_mb: PositiveFloat = 1_000

    storage: Literal["on", "off"] = "on"
    data_dir: Path | None = None
    database: SecretStr | None = None
    audit_rate: float = Field(0.02, ge=0, le=1)
    lease_seconds: float = Field(300, gt=0, le=86_400)
    retention_days: float | None = Field(None, gt=0, le=100_000)
    webhook_url: HttpUrl | None = None
    webhook_secret: SecretStr | None = None

    keys: Literal["auto", "off"] = "auto"
    admin_key_file: Path | None = None
    allowed_hosts: Annotated[tuple[str, ...], NoDecode] = ()

    @field_validator("allowed_hosts", mode="before")
    @classmethod
    def _split(cls, hosts: object) -> object:
        return hosts.lower().replace(",", " ").split() if isinstance(hosts, str) else hosts

    @property
    def image_limits(self) -> ImageLimits:
        return ImageLimits(self.max_image_mb, self.max_megapixels)


def read_settings(**given: Any) -> Settings:
    """The environment's settings, overridden by those given that are not None."""
    try:
        return Settings(**{name: value for name, value in given.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0]) if first["loc"] else "settings"
        raise OptionError(f"Invalid {name} (DEMUR_{name.upper()}): {first['msg']}.") from error
