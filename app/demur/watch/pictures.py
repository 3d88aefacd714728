"""From a file to what is sent: its bytes, and its reference, group and tags."""

import hashlib
import io
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from demur.core.errors import DemurError, ImageError, OptionError
from demur.core.tags import read_part
from demur.core.text import TAG_LENGTH, checked_tag, repaired
from demur.images import ImageLimits, may_be_image
from demur.images.jpeg import has_end_marker
from demur.images.limits import missing_extra
from demur.images.reader import identify

if TYPE_CHECKING:
    from pydicom import Dataset

FIELD = re.compile(r"{([^{}]*)}")
PATH_FIELDS = ("path", "folder", "name")
# Writers give these endings to a file, and rename it when it is whole.
DRAFT_ENDINGS = (".tmp", ".temp", ".part", ".partial", ".filepart", ".crdownload", "~")
# Some writers set a file's length first, and what they have not yet written reads as zeros.
UNWRITTEN = bytes(1_024)
PATIENT_GROUP = 0x0010


@dataclass(frozen=True)
class Names:
    reference: str
    group: str | None = None
    # Its tags, as `core/tags.py` writes them.
    part: str = ""


@dataclass(frozen=True)
class Picture:
    content: bytes
    names: Names


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


@dataclass(frozen=True, kw_only=True)
class Reading:
    """The user's choices. In a template, {FIELD} stands for a part of the path or a header."""

    reference: str | None = None
    group: str | None = None
    tags: Sequence[str] = ()
    match: re.Pattern[str] = re.compile("")
    studies: bool = False
    keep_headers: bool = False
    limits: ImageLimits
    study_megabytes: float

    def __post_init__(self) -> None:
        read_part([FIELD.sub("x", tag) for tag in self.tags])
        for template in (self.reference or "", self.group or "", *self.tags):
            for field in FIELD.findall(template):
                of_path = field in (*PATH_FIELDS, *self.match.groupindex) or field.isdecimal()
                if not of_path and not _is_keyword(field):
                    raise OptionError(
                        f"{{{field}}} is not {{path}}, {{folder}}, {{name}}, a number, a group of "
                        "--match or a DICOM keyword such as {PatientID}."
                    )

    def wants(self, name: str) -> bool:
        is_draft = name.lower().endswith(DRAFT_ENDINGS)
        return may_be_image(PurePosixPath(name)) and not is_draft and bool(self.match.search(name))

    def picture(self, name: str, content: bytes) -> Picture:
        """Raises a `DemurError` if this file cannot be sent."""
        kind = identify(content)
        if content.endswith(UNWRITTEN) and _lacks_its_end(content):
            raise ImageError(f"The {kind} file was never finished.", code="damaged_image")
        if kind != "DICOM":
            return Picture(content, self.names(name, {}))
        headers, without_patient = _read_dicom(content, self.limits)
        return Picture(content if self.keep_headers else without_patient, self.names(name, headers))

    def study_of(self, name: str, start: bytes) -> str:
        """The reference of a file that cannot be sent, from its path and its first bytes."""
        headers = {}
        with suppress(Exception):  # pydicom raises nearly anything.
            if identify(start) == "DICOM":
                from demur.images.dicom import parse_dicom

                dataset, _ = parse_dicom(start, self.limits, only_headers=True)
                # A report shares its study's UID, but no image is missing without it.
                headers = _headers_of(dataset) if "Rows" in dataset else {}
        return replace(self, group=None, tags=()).names(name, headers).reference

    def names(self, name: str, headers: Mapping[str, str]) -> Names:
        name = repaired(name)
        path, found = PurePosixPath(name), self.match.search(name)
        fields = {
            **headers,
            **{str(number): part for number, part in enumerate(path.parts, 1)},
            **{"path": name, "folder": name.rpartition("/")[0], "name": path.stem},
            **(found.groupdict() if found else {}),
        }

        def value(field: re.Match[str]) -> str:
            if not fields.get(field[1]):
                raise OptionError(f"The file has no {field[0]}.", code="missing_field")
            return fields[field[1]]

        # The path of a DICOM file often holds the patient's name.
        usual = ("StudyInstanceUID", "folder") if self.studies else ("SOPInstanceUID",)
        reference = next(filter(None, map(fields.get, usual)), name)[-TAG_LENGTH:]
        reference = checked_tag(FIELD.sub(value, self.reference or ""), "reference") or reference
        group = checked_tag(FIELD.sub(value, self.group or ""), "group")
        return Names(reference, group, read_part([FIELD.sub(value, tag) for tag in self.tags]))


def looks_unfinished(content: bytes) -> bool:
    """Whether more may come, though a decoder might already take it."""
    with suppress(ImageError):
        if identify(content) in ("JPEG", "PNG"):
            return _lacks_its_end(content)
    return content.endswith(UNWRITTEN)


def _lacks_its_end(content: bytes) -> bool:
    kind = identify(content)
    if kind == "JPEG":
        with suppress(ValueError):
            return not has_end_marker(content)
    return kind == "PNG" and b"IEND\xaeB`\x82" not in content


def _is_keyword(field: str) -> bool:
    if not find_spec("pydicom"):
        raise OptionError(f"{{{field}}} is no part of a path. {missing_extra('DICOM', 'dicom')}")
    from pydicom.datadict import tag_for_keyword

    return bool(field) and tag_for_keyword(field) is not None


def _headers_of(dataset: "Dataset") -> dict[str, str]:
    return {
        element.keyword: str(element.value).strip()
        for element in dataset
        if not element.is_empty and element.VR != "SQ" and not isinstance(element.value, bytes)
    }


def _read_dicom(content: bytes, limits: ImageLimits) -> tuple[dict[str, str], bytes]:
    """Return its headers, and the file without people's names, patient data or private headers."""
    if not find_spec("pydicom"):
        raise missing_extra("DICOM", "dicom")
    from pydicom import DataElement, Dataset

    from demur.images.dicom import open_dicom

    def drop_if_personal(holder: Dataset, element: DataElement) -> None:
        if element.VR == "PN" or element.tag.group == PATIENT_GROUP or element.tag.is_private:
            del holder[element.tag]

    try:
        dataset, _ = open_dicom(content, limits)
        headers = _headers_of(dataset)
        dataset.walk(drop_if_personal)
        written = io.BytesIO()
        dataset.save_as(written)
    except DemurError:
        raise
    except Exception as error:  # pydicom raises nearly anything, and may quote a header.
        cause = f"The DICOM file is damaged or truncated ({type(error).__name__})."
        raise ImageError(cause, code="damaged_image") from error
    return headers, written.getvalue()
