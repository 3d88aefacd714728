"""Finding a bundle by its folder, or by its name in a model store."""

import os
from pathlib import Path

from demur.bundles.bundle import Bundle
from demur.bundles.manifest import HEAD, MANIFEST, THRESHOLDS, TRUNK
from demur.core.errors import NotFoundError, OptionError
from demur.core.settings import Settings
from demur.models.version_record import Record, has_versions, open_in_service, open_version

SHIPPED_DEFAULT = "cifar10"
VERSIONS = ".versions"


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


def versions_folder(settings: Settings) -> Path:
    if settings.versions_dir:
        return settings.versions_dir.expanduser()
    if settings.model_store is None or is_shipped(settings):
        return settings.data_folder / "versions"
    return settings.model_store / VERSIONS


def home_of(name: str, settings: Settings) -> Path:
    """The name's folder of versions, or where it will be."""
    folder = find_folders(settings).get(name)
    return folder if folder and has_versions(folder) else versions_folder(settings) / name


def is_superseded(folder: Path, settings: Settings) -> bool:
    """Whether a plain folder is no longer served, because its name has versions."""
    home = versions_folder(settings) / folder.absolute().name
    in_store = _is_in_store(folder, settings) and has_versions(home)
    return in_store or _versions_nearby(folder) is not None


def _versions_nearby(folder: Path) -> Path | None:
    """A store may be given as a bundle one day, and as the folder above it the next."""
    folder = folder.absolute()
    homes = (place / VERSIONS / folder.name for place in (folder.parent, folder))
    return next(filter(has_versions, homes), None)


def plain_folders(settings: Settings) -> dict[str, Path]:
    store = settings.model_store or shipped_store()
    if not store.is_dir():
        raise NotFoundError(f"The model store {store} is not a folder.", code="unknown_store")
    plain = [store.resolve()] if _is_bundle(store) else filter(_is_bundle, _visible(store))
    return {folder.name: folder for folder in plain}


def find_folders(settings: Settings) -> dict[str, Path]:
    """For each name, its folder of versions or else its bundle. `open_in_service` takes either."""
    with_versions = filter(has_versions, _visible(versions_folder(settings)))
    folders = plain_folders(settings)
    if settings.versions_dir is None:
        folders = {name: _versions_nearby(folder) or folder for name, folder in folders.items()}
    folders |= {folder.name: folder for folder in with_versions}
    return dict(sorted(folders.items()))


def _visible(folder: Path) -> list[Path]:
    # A user may have no data folder at all, or none that they may enter.
    if not os.path.isdir(folder):  # noqa: PTH112
        return []
    return [path for path in folder.iterdir() if not path.name.startswith(".")]


def list_bundles(settings: Settings) -> dict[str, Path]:
    """As `find_folders`, for a store that must hold something."""
    bundles = find_folders(settings)
    if bundles:
        return bundles
    store = settings.model_store or shipped_store()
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
    """Open a bundle given as a folder, as a name in the store, or as NAME@VERSION."""
    if model is not None and _is_bundle(Path(model)):
        # From inside the store, a name is also a folder, and still means the version in service.
        path = Path(model)
        by_name = os.fspath(model) == path.name and _is_in_store(path, settings)
        return open_in_service(find_folders(settings).get(path.name, path) if by_name else path)
    if model is not None and len(Path(model).parts) != 1:
        raise NotFoundError(f"{model} is not a bundle: it has no {MANIFEST}.", code="unknown_model")
    bundles = list_bundles(settings)
    name = os.fspath(model) if model else default_name(list(bundles), settings)
    stem, _, wanted = (name or "").rpartition("@")
    if name not in bundles and stem in bundles and has_versions(bundles[stem]):
        return open_version(bundles[stem], Record.read(bundles[stem]).find(wanted).number)
    return open_in_service(bundles[choose_name(name, list(bundles))])


def _is_in_store(folder: Path, settings: Settings) -> bool:
    store = (settings.model_store or shipped_store()).resolve()
    return store in (folder.absolute().parent.resolve(), folder.resolve())
