"""Finding a bundle by its folder, or by its name in a model store."""

import os
from pathlib import Path

from demur.bundles.bundle import Bundle
from demur.bundles.manifest import HEAD, MANIFEST, THRESHOLDS, TRUNK
from demur.errors import NotFoundError, OptionError
from demur.settings import Settings

SHIPPED_DEFAULT = "cifar10"


def shipped_store() -> Path:
    """Inside the package when installed from a wheel; at the top of a checkout otherwise."""
    package = Path(__file__).resolve().parents[1]
    in_wheel = package / "model_store"
    return in_wheel if in_wheel.is_dir() else package.parents[1] / "model_store"


def is_shipped(settings: Settings) -> bool:
    return settings.model_store is None or settings.model_store.resolve() == shipped_store()


def _is_bundle(folder: Path) -> bool:
    # Any one file counts, so that a bundle that lost its manifest is reported, not passed over.
    return any(os.path.exists(folder / name) for name in (MANIFEST, TRUNK, HEAD, THRESHOLDS))  # noqa: PTH110


def list_bundles(settings: Settings) -> dict[str, Path]:
    store = settings.model_store or shipped_store()
    if not store.is_dir():
        raise NotFoundError(f"The model store {store} is not a folder.", code="unknown_store")
    if _is_bundle(store):
        return {store.resolve().name: store.resolve()}
    folders = sorted(path for path in store.iterdir() if not path.name.startswith("."))
    if bundles := {folder.name: folder for folder in folders if _is_bundle(folder)}:
        return bundles
    raise NotFoundError(f"The model store {store} holds no bundle.", code="unknown_store")


def default_name(names: list[str], settings: Settings) -> str | None:
    if settings.default_model:
        return settings.default_model
    if len(names) == 1:
        return names[0]
    return SHIPPED_DEFAULT if is_shipped(settings) else None


def choose_name(name: str | None, names: list[str]) -> str:
    if name is None:
        raise OptionError(f"Name a model: one of {', '.join(names)}.", code="model_required")
    if name not in names:
        raise NotFoundError(
            f"There is no model '{name}'; the store has {', '.join(names)}.", code="unknown_model"
        )
    return name


def find_bundle(model: str | os.PathLike[str] | None, settings: Settings) -> Bundle:
    """Open a bundle given as a folder, or as a name in the store."""
    if model is not None and _is_bundle(Path(model)):
        return Bundle.open(Path(model))
    if model is not None and len(Path(model).parts) != 1:
        raise NotFoundError(f"{model} is not a bundle: it has no {MANIFEST}.", code="unknown_model")
    bundles = list_bundles(settings)
    name = os.fspath(model) if model else default_name(list(bundles), settings)
    return Bundle.open(bundles[choose_name(name, list(bundles))])
