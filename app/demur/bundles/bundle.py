"""A model's folder, read whole and checked."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from demur.bundles.manifest import (
    FAMILIARITY,
    FORMAT_VERSION,
    MANIFEST,
    MODEL_FILES,
    SECOND,
    THRESHOLDS,
    Manifest,
    Thresholds,
    member_file,
    short_hash,
)
from demur.bundles.upgrade import upgraded_policies
from demur.core.costs import Costs, Prices
from demur.core.errors import BundleError, DemurError, NotFoundError
from demur.core.policy import UNCALIBRATED_NAME, Policy, uncalibrated
from demur.tasks.task import Task

Document = TypeVar("Document", bound=BaseModel)
Parsed = TypeVar("Parsed")


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest
    policies: dict[str, Policy]
    default_policy: str
    default_was_asked_for: bool = False
    costs: dict[str, Costs] = field(default_factory=dict)
    # The names that a later member's graphs have in the folder.
    stored_as: dict[str, str] = field(default_factory=dict)
    # What stands before the name of each of its files there.
    prefix: str = ""

    @classmethod
    def open(cls, folder: Path) -> "Bundle":
        manifest = read_document(folder / MANIFEST, Manifest)
        if not (folder / THRESHOLDS).exists():
            policy = uncalibrated(manifest.open_task().usual_score)
            return cls(folder, manifest, {UNCALIBRATED_NAME: policy}, UNCALIBRATED_NAME)
        thresholds = read_document(folder / THRESHOLDS, Thresholds)
        problem = _mismatch(manifest, thresholds)
        if problem:
            raise BundleError(
                f"{_shown(folder / THRESHOLDS)} {problem}; delete it and calibrate again."
            )
        policies = upgraded_policies(thresholds.policies)
        default = thresholds.default, thresholds.default_was_asked_for
        return cls(folder, manifest, policies, *default, thresholds.costs)

    @cached_property
    def name(self) -> str:
        # A link keeps its own name, but "." and ".." have none.
        return self.folder.resolve().name if self.folder.name in ("", "..") else self.folder.name

    @cached_property
    def task(self) -> Task:
        return self.manifest.open_task()

    @cached_property
    def version(self) -> str:
        return self.manifest.version

    def member(self, number: int) -> "Bundle":
        """One network of an ensemble, for a draw source to open as if it were the only one."""
        member = self.manifest.members[number]
        return replace(
            self,
            manifest=self.manifest.model_copy(update=dict(member)),
            stored_as={name: member_file(name, number) for name in MODEL_FILES[member.draws]},
        )

    @property
    def second(self) -> "Bundle":
        """A cascade's second model, to be opened as if it were the only one."""
        assert self.manifest.cascade is not None
        return replace(self, manifest=self.manifest.cascade.second, prefix=SECOND)

    def read(self, name: str) -> bytes:
        """The content of a file that the manifest lists, if its hash is right."""
        name = self.stored_as.get(name, name)
        content = _read_bytes(self.folder / (self.prefix + name))
        if hashlib.sha256(content).hexdigest() != self.manifest.files[name]:
            raise self.damaged(name, f"its SHA-256 is not the one in {MANIFEST}")
        return content

    def damaged(self, name: str, cause: object) -> BundleError:
        return _damaged(self.folder / (self.prefix + self.stored_as.get(name, name)), cause)

    @contextmanager
    def blaming(self, name: str) -> Iterator[None]:
        """Report any unexpected error in the block as damage to that file."""
        try:
            yield
        except DemurError:
            raise
        except Exception as error:  # Parsers raise nearly anything on damaged input.
            raise self.damaged(name, str(error)[:500]) from error

    def parse(self, name: str, parser: Callable[[bytes], Parsed]) -> Parsed:
        with self.blaming(name):
            return parser(self.read(name))

    def policy(self, name: str | None) -> tuple[str, Policy]:
        name = name or self.default_policy
        if name not in self.policies:
            raise NotFoundError(
                f"Model '{self.name}' has no policy '{name}'; it has {', '.join(self.policies)}.",
                code="unknown_policy",
            )
        return name, self.policies[name]

    @property
    def tag_names(self) -> tuple[str, ...]:
        """Those that any of its policies is certified by."""
        return tuple(sorted({name for policy in self.policies.values() for name in policy.tags}))

    @cached_property
    def policy_versions(self) -> dict[str, str]:
        return {name: self._version_of(policy) for name, policy in self.policies.items()}

    def _version_of(self, policy: Policy) -> str:
        basis = [self.version, self.manifest.samples, self.manifest.files.get(FAMILIARITY)]
        # The evidence has the unit too, and stored policies were hashed without this copy of it.
        dump = policy.model_dump(
            mode="json", exclude_defaults=True, exclude={"guarantee": {"unit"}}
        )
        return short_hash([basis, dump])

    @property
    def prices(self) -> Prices | None:
        """Those that were given last. Every policy is shown at these, so that they compare."""
        given = [policy.prices for policy in self.policies.values() if policy.prices]
        return given[-1] if given else None

    def costs_key(self, policy: Policy, prices: Prices) -> str:
        return short_hash([self._version_of(policy), prices.model_dump(mode="json")])

    def costs_of(self, policy: Policy) -> Costs | None:
        """On the labelled images of the latest calibration or training that priced it."""
        return self.costs.get(self.costs_key(policy, self.prices)) if self.prices else None

    @cached_property
    def identity(self) -> str:
        """Equal for two bundles only if they give the same replies."""
        return short_hash([self.policy_versions, self.default_policy])


def _mismatch(manifest: Manifest, thresholds: Thresholds) -> str | None:
    if thresholds.model_version != manifest.version:
        return f"was fitted for model version {thresholds.model_version}, not {manifest.version}"
    if thresholds.samples != manifest.samples:
        return f"was fitted for {thresholds.samples} draws, not {manifest.samples}"
    check = manifest.files.get(FAMILIARITY)
    task = manifest.open_task()
    for name, policy in thresholds.policies.items():
        by_class = policy.sets or _classes_named(policy)
        if policy.score not in task.scores or (by_class and not task.labels):
            return f"has a policy '{name}' that is not for {manifest.task}"
        if policy.unfamiliar_above is not None and (not check or check != thresholds.familiarity):
            return f"has a policy '{name}' fitted with another {FAMILIARITY}"
        if policy.stopping and policy.stopping.after[-1] >= manifest.samples:
            return f"has a policy '{name}' that stops after more draws than there are"
        if policy.sets and len(policy.sets.floors) not in (1, len(manifest.classes)):
            return f"has a policy '{name}' with prediction sets for other classes"
        unknown = _classes_named(policy) - set(manifest.classes)
        if unknown:
            return f"has a policy '{name}' that names an unknown class '{min(unknown)}'"
    return None


def _classes_named(policy: Policy) -> set[str]:
    targets = policy.guarantee.targets if policy.guarantee else ()
    named = {*policy.always_refer, *(policy.prevalence or ())}
    named |= {target.label for target in targets if target.label is not None}
    return named | ({policy.screening.label} if policy.screening else set())


def _shown(path: Path) -> str:
    """Enough to find the file, without telling a remote caller where the store is."""
    return f"{path.parent.name}/{path.name}"


def _damaged(path: Path, cause: object) -> BundleError:
    return BundleError(f"{_shown(path)} is damaged: {' '.join(str(cause).split())}.")


def _read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise BundleError(f"{_shown(path)} cannot be read: {error.strerror}.") from error


def read_document(path: Path, kind: type[Document]) -> Document:
    try:
        # From bytes, `json` copes with the BOM or UTF-16 that a Windows editor leaves.
        document = json.loads(_read_bytes(path))
        # It also lets half of a surrogate pair through, which no reply could carry.
        json.dumps(document, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise _damaged(path, f"it is not JSON ({error})") from error
    found = document.get("format_version") if isinstance(document, dict) else None
    if isinstance(found, int) and found > FORMAT_VERSION:
        raise BundleError(
            f"{_shown(path)} has format version {found}, and this Demur reads up to "
            f"{FORMAT_VERSION}; upgrade Demur."
        )
    try:
        return kind.model_validate(document)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise _damaged(path, f"{place}: {first['msg']}" if place else first["msg"]) from error
