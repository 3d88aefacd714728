"""Every setting of the service, each also read from a `DEMUR_*` variable."""

from pathlib import Path
from typing import Any

from pydantic import Field, PositiveFloat, PositiveInt, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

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
    threads: PositiveInt | None = None

    max_image_mb: PositiveFloat = 50
    max_megapixels: PositiveFloat = 64
    max_batch_images: PositiveInt = 256
    max_request_mb: PositiveFloat = 200
    max_samples: int = Field(1_000, ge=2)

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
