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

from demur.core.errors import OptionError

Device = Literal["auto", "cpu", "cuda"]
ORIGIN = re.compile(r"https?://(\[[0-9a-f:.]+\]|[a-z0-9._-]+)(:[0-9]+)?")
PATH_PREFIX = re.compile(r"(/[A-Za-z0-9_~-][A-Za-z0-9._~-]*)*")


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="DEMUR_", env_ignore_empty=True, frozen=True)

    model_store: Path | None = Field(
        None, description="A folder of bundles, or one bundle. Default: the shipped models."
    )
    versions_dir: Path | None = Field(
        None, description="Where versions are kept. Default: `.versions` in the store."
    )
    default_model: str | None = Field(
        None,
        description="It answers requests that name no model. Default: the store's only model, or "
        "the shipped `cifar10`.",
    )
    host: str = Field("127.0.0.1", description="The address that the service listens on.")
    port: int = Field(8000, ge=0, le=65_535, description="The port that the service listens on.")
    device: Device = Field(
        "auto",
        description="`auto` takes CUDA when it works. `cuda` fails with the cause and never falls "
        "back.",
    )
    gpu: int = Field(0, ge=0, description="Which GPU every command uses, counting from 0.")
    cuda_graphs: Literal["auto", "off"] = Field(
        "auto", description="Whether a GPU replays recorded runs."
    )
    as_on_gpu: bool = Field(
        False, description="For tests: take the GPU's way through the code on a CPU."
    )
    write_reports: bool = Field(
        True,
        description="Whether a new bundle gets its report. Its promises are tested either way.",
    )
    threads: PositiveInt | None = Field(
        None, description="Threads that run the model. Default: the cores that the process may use."
    )
    workers: PositiveInt = Field(
        1,
        description="Processes on the one port. Each has its own models and backlog, and an equal "
        "share of the cores.",
    )
    memory_mb: PositiveFloat = Field(
        2_000, description="A worker that holds more unloads idle models."
    )
    root_path: str = Field("", description="The path prefix that a proxy serves Demur under.")
    log_format: Literal["text", "json"] = Field("text", description="The form of the log's lines.")
    reload_seconds: float = Field(
        2, ge=0, le=86_400, description="How often the model store is looked at; 0 for never."
    )
    shutdown_seconds: PositiveInt = Field(
        30, description="How long requests may go on after SIGTERM."
    )

    max_image_mb: PositiveFloat = Field(50, description="The size of one file.")
    max_megapixels: PositiveFloat = Field(
        64,
        description="The pixels of one image as it is decoded. For segmentation, also their sum "
        "over a request.",
    )
    max_batch_images: PositiveInt = Field(256, description="The images in one request.")
    max_request_mb: PositiveFloat = Field(200, description="The size of a request's body.")
    max_samples: int = Field(1_000, ge=2, description="The draws that a request may ask for.")
    max_reply_mb: PositiveFloat = Field(
        64, description="The estimated size of one request's answers."
    )
    max_backlog_images: PositiveInt = Field(
        512, description="The images that are waiting or being worked on."
    )
    max_backlog_mb: PositiveFloat = Field(
        1_000,
        description="The memory reserved for those images and for replies that are being sent.",
    )
    max_stall_seconds: float = Field(
        10,
        gt=0,
        le=86_400,
        description="How long a connection may pause, or an upload fall behind 8 kB a second.",
    )

    storage: Literal["on", "off"] = Field(
        "on", description="`off` keeps nothing about any image. Keys and holds still apply."
    )
    data_dir: Path | None = Field(
        None,
        description="A folder on a local disk, for `demur.sqlite3`. Default on Linux: "
        "`~/.local/share/demur`.",
    )
    database: SecretStr | None = Field(
        None,
        description="`postgresql://USER:PASSWORD@HOST/NAME` or `sqlite:///FILE`. Default: that "
        "file in the data folder.",
    )
    database_seconds: float = Field(
        8, gt=0, le=3_600, description="How long a request waits for the database."
    )
    audit_rate: float = Field(
        0.02, ge=0, le=1, description="The usual chance that an accepted image is also reviewed."
    )
    readers: int = Field(
        1,
        ge=1,
        le=2,
        description="With 2, two people answer each case, and a third if they disagree.",
    )
    lease_seconds: float = Field(
        300, gt=0, le=86_400, description="How soon an abandoned case returns to the queue."
    )
    retention_days: float | None = Field(
        None,
        gt=0,
        le=100_000,
        description="A case is removed this long after its last verdict, unless it is disputed or "
        "has an unsent webhook. Default: never.",
    )
    label_days: float = Field(
        30,
        ge=0,
        le=100_000,
        description="How long an accepted answer is kept, for the record, later labels and holds.",
    )
    keep_image_hours: float = Field(
        0,
        ge=0,
        le=100_000,
        description="How long an accepted image is kept, so that a hold can send it to review.",
    )
    webhook_url: HttpUrl | None = Field(
        None, description="Where verdicts, holds and alarms are posted."
    )
    webhook_secret: SecretStr | None = Field(
        None, description="It signs those messages. Give two, with a comma, while you replace one."
    )

    keys: Literal["auto", "off"] = Field(
        "auto", description="`off` makes an admin of anyone who can reach the port."
    )
    admin_key_file: Path | None = Field(
        None,
        description="A file that holds an admin key of 20 or more characters. It is read at start.",
    )
    oidc_issuer: str | None = Field(
        None,
        description="An OpenID Connect provider whose accounts may sign in, as it names itself.",
    )
    oidc_client_id: str | None = Field(None, description="Demur's id at that provider.")
    oidc_client_secret_file: Path | None = Field(
        None, description="A file that holds Demur's secret there. It is read at start."
    )
    oidc_scopes: str = Field("openid profile email", description="What Demur asks it for.")
    oidc_roles_claim: str = Field(
        "roles",
        description="The claim with `demur-admin`, `demur-review` or `demur-predict`. Dots lead "
        "into a nested one.",
    )
    oidc_tags_claim: str | None = Field(
        None,
        description="The claim with the tags that an account is limited to, or `*`. Default: no "
        "account is limited.",
    )
    allowed_hosts: Annotated[tuple[str, ...], NoDecode] = Field(
        (),
        description="Further host names to answer to, such as "
        "`demur.lab.example,*.svc.cluster.local`.",
    )
    cors_origins: Annotated[tuple[str, ...], NoDecode] = Field(
        (),
        description="Sites whose scripts may call the API, such as `https://lims.lab.example`. "
        "There is no wildcard.",
    )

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
        path = path.rstrip("/")
        if not PATH_PREFIX.fullmatch(path):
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
