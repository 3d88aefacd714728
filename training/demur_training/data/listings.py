"""The files of one DATA argument, the tables that list its images, and what those say of each."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from demur.cells import NO_VALUE, PICTURE_NAME, folded, some
from demur.core.errors import DataError, OptionError
from demur.images import is_clutter
from demur.tables import ROWS_SAMPLED, Table
from demur_training.data import class_lists
from demur_training.data.files import TABLE_ENDINGS, Files, open_files
from demur_training.data.folders import split_of_file, splits_among, splits_of_paths
from demur_training.data.label_tables import (
    LABEL_STUDIO,
    REGIONS,
    Roles,
    asked_column,
    is_id,
    only_one,
    open_tables,
    study_column,
    tag_columns,
    yes_or_no,
)
from demur_training.data.matching import Matcher, folder_of, plain_path, stem_of
from demur_training.data.pairing import mask_marks, without_masks
from demur_training.data.request import Findings
from demur_training.data.source import Kind, Sample
from demur_training.data.splits import Split
from demur_training.data.ticks import Ticks, mark_columns, read_ticks

# Deeper files, or more in one folder, describe single images or classes.
DEEPEST_TABLE = 2
MOST_TABLES_IN_A_FOLDER = 30
VOC_MASKS = "SegmentationClass/"
VOC_MASK_LISTS = "ImageSets/Segmentation/"
# The columns that can hold each kind of truth, the preferred one first.
TRUTH_ROLES: dict[Kind | None, tuple[str, ...]] = {
    None: ("label", "mask", "value"),
    "values": ("value", "label"),
    "masks": ("mask", "label"),
    "findings": ("findings", "label"),
}


@dataclass(frozen=True)
class Listing:
    """A table that lists images."""

    table: Table
    matcher: Matcher
    path: int
    # One column, several of yes and no, or none.
    truth: tuple[int, ...] = ()
    holds: Kind | None = None
    # Whether more speaks for that than its being the only other column.
    is_named: bool = False
    # Columns with no role, any of which might be the label.
    others: tuple[int, ...] = ()

    def without_truth(self) -> "Listing":
        return replace(self, truth=(), holds=None, others=())

    def truths(self) -> Sequence[str | Ticks]:
        """Each row's, with empty text for none."""
        table = self.table
        if not self.truth:
            return [""] * len(table.lines)
        if self.holds == "findings" and table.header[self.truth[0]] != REGIONS:
            return [ticks or "" for ticks in read_ticks(table, self.truth)]
        if len(self.truth) == 1:
            return ["" if cell in NO_VALUE else cell for cell in table.cells(self.truth[0])]
        classes = []
        for line, cells in table.rows():
            marked = [table.header[index] for index in self.truth if yes_or_no(cells[index])]
            if len(marked) > 1:
                raise DataError(
                    f"{table.name}, line {line}: {some(marked)} are all marked. For several "
                    "findings, pass --task multilabel. For one class, name its column, or those of "
                    f"the classes with commas, with --label-column. {table.describe()}"
                )
            classes.append("".join(marked))
        return classes

    def contradicts(self, found: list[Sample]) -> bool:
        """Whether a row gives one of these images another truth."""
        known, folder = {sample.name: sample.truth for sample in found}, folder_of(self.table.name)
        for cell, truth in zip(self.table.cells(self.path), self.truths(), strict=True):
            others = {known.get(name, truth) for name in self.matcher.find(cell, folder)}
            if truth and others and truth not in others:
                return True
        return False

    def samples(self, roles: Roles, findings: Findings) -> Iterator[Sample]:
        """A row that lacks its file or its truth becomes a problem."""
        table, folder = self.table, folder_of(self.table.name)
        named_split = split_of_file(table.name)
        is_first = True
        texts = table.cells(self.truth[0] if self.truth else self.path)
        rows = zip(roles.rows(), table.cells(self.path), self.truths(), texts, strict=True)
        for (line, split, group, reviewed, part, study), cell, truth, text in rows:
            if is_clutter(cell.replace("\\", "/").rpartition("/")[2]):
                continue
            if "\n" in cell + text + group:
                raise DataError(f"{table.name}, line {line}: is a quote left open?")
            names = self.matcher.find(cell, folder, split if split >= 0 else named_split)
            if len(names) > 1:
                # Each class may number its files afresh.
                names = [name for name in names if f"/{truth}/" in f"/{name}"] or names
            if len(names) > 1:
                raise DataError(
                    f"{table.name}, line {line}: '{cell}' could be {some(names)}. "
                    "Name the folder of the images with --images, or write more of each path."
                )
            if self.truth and not truth:
                findings.problems.append(f"{table.name}, line {line}: it has no label ({cell}).")
            elif not names:
                findings.problems.append(f"{table.name}, line {line}: there is no file '{cell}'.")
            else:
                if is_first and names[0] != folder + plain_path(cell):
                    findings.notes.append(
                        f"{table.name}: files were found by name; '{cell}' is {names[0]}."
                    )
                is_first, files = False, self.matcher.files
                yield Sample(
                    files, names[0], truth, split, group, reviewed, table.name, line, part, study
                )


@dataclass
class Inventory:
    files: Files
    # The one file among them that is DATA, if any.
    named: str | None
    # The kind of truth that the task takes, if the task is known.
    wanted: Kind | None
    findings: Findings

    @property
    def name(self) -> str:
        return str(self.files.place / (self.named or ""))

    @cached_property
    def matchers(self) -> list[Matcher]:
        """Where to look for the images that a file lists, in order."""
        files, request = self.files, self.findings.request
        own = Matcher(files, lambda: without_masks(files.images))
        if request.images is None:
            return [own]
        elsewhere = open_files(Path(request.images))
        if elsewhere:
            given = Matcher(elsewhere, lambda: without_masks(elsewhere.images))
        else:
            inside = f"/{request.images.strip('/')}/"
            names = [name for name in files.images if inside in f"/{name}"]
            if not names:
                raise OptionError(f"--images: there is no folder or archive {request.images}.")
            within = names[0][: f"/{names[0]}".index(inside) + len(inside) - 1]
            given = Matcher(files, names.copy, within)
        # Of several DATA arguments, some may have their images with them.
        return [given, own] if len(request.paths) > 1 else [given]

    @property
    def matcher(self) -> Matcher:
        """Of the images that its tables list, or else of its own."""
        return self.listings[0].matcher if self.listings else self.matchers[-1]

    @cached_property
    def sidecars(self) -> list[str]:
        """The documents that are named as an image is."""
        if self.named:
            return []
        stems = set(map(stem_of, self.files.documents))
        shared = stems.intersection(map(stem_of, self.matchers[0].files.images)) if stems else stems
        return [name for name in self.files.documents if stem_of(name) in shared]

    @cached_property
    def documents(self) -> list[str]:
        """The others, which may speak of many images."""
        if self.named or not self.files.names:
            return [self.named] if self.named else []
        wrapper = posixpath.commonprefix([self.files.names[0], self.files.names[-1]]).count("/")
        names = sorted(set(self.files.documents).difference(self.sidecars))
        if any(VOC_MASK_LISTS in name for name in names):
            # Pascal VOC's other lists are for its other tasks.
            names = [name for name in names if VOC_MASK_LISTS in name or "ImageSets/" not in name]
        crowding = Counter(map(posixpath.dirname, names))
        return [
            name
            for name in names
            if name.count("/") - wrapper <= DEEPEST_TABLE
            and (crowding[posixpath.dirname(name)] <= MOST_TABLES_IN_A_FOLDER or "parquet" in name)
            # A competition's example of an answer has made-up labels.
            and "submission" not in stem_of(name).lower()
        ]

    @cached_property
    def is_voc(self) -> bool:
        """Whether it has the folder in which Pascal VOC, CVAT and LabelMe keep masks of classes."""
        return any(f"/{VOC_MASKS}" in f"/{name}" for name in self.files.images)

    def is_coco(self, name: str) -> bool:
        marks = (b'"images"', b'"annotations"', b'"categories"')
        return name.lower().endswith(".json") and self.files.has_marks(name, *marks)

    @cached_property
    def whole(self) -> str | None:
        """The table whose rows alone count: the one that was named, or `labels.csv` at the top."""
        if self.named:
            return self.named
        return next((n for n in self.documents if n.lower() in ("labels.csv", "labels.tsv")), None)

    @cached_property
    def listings(self) -> list[Listing]:
        names = [n for n in self.documents if n.lower().endswith(TABLE_ENDINGS)]
        if self.whole:
            splits = splits_among(map(stem_of, names))
            names = [name for name in names if name == self.whole or stem_of(name) in splits]
        opened = []
        for name in names:
            try:
                if not self.is_coco(name):
                    tables, inside = open_tables(self.files, name, self.findings)
                    for table in tables:
                        table.cells(0)  # So that a faulty row shows here.
                        opened.append((table, inside))
            except DataError as error:
                # A licence or a log may mention images, and need not be a table at all.
                if self.named or name.lower().endswith((".csv", ".tsv", ".parquet", ".jsonl")):
                    raise
                self.findings.notes.append(f"Ignored: {error}")
        self.findings.saw([table for table, _ in opened])
        listings = []
        for table, inside in opened:
            for matcher in [Matcher(inside, list)] if inside else self.matchers:
                listing = self._listing(table, matcher)
                if listing:
                    listings.append(self._with_truth(listing))
                    break
        if any(each.is_named and each.table.name == self.whole for each in listings):
            return [
                each if each.table.name == self.whole else each.without_truth() for each in listings
            ]
        return listings

    def _listing(self, table: Table, matcher: Matcher) -> Listing | None:
        """None unless a column names files that are there."""
        folder = folder_of(table.name)
        table = table.without_header(lambda cell: bool(matcher.find(cell, folder)))

        def files_in(column: int) -> list[list[str]]:
            """For some rows in turn, so that two columns are equal only if they agree in each."""
            cells = table.cells(column)
            sample = cells[:: max(1, len(cells) // ROWS_SAMPLED)]
            rows = [matcher.find(cell, folder)[:1] for cell in sample]
            found = len({name for names in rows for name in names})
            # Class numbers may be the stems of a few files by chance.
            is_plain = any(map(PICTURE_NAME.search, sample)) or column in table.usual("path")
            return rows if found and (is_plain or 4 * found >= min(len(cells), 100)) else []

        def plainness(column: int) -> tuple[bool, int]:
            cell = table.sample[0][column]
            return bool(PICTURE_NAME.search(cell)), -mask_marks(plain_path(cell))

        asked = asked_column(table, "path", self.findings)
        columns = [index for index in table.usual("path") if files_in(index)]
        if asked is not None:
            columns = [asked] if files_in(asked) else []
        elif not columns:
            free = set(range(len(table.header))).difference(table.usual("mask"))
            # Under no heading, numbers only count the rows.
            columns = [
                i for i in sorted(free) if files_in(i) and (table.header[i] or plainness(i)[0])
            ]
        best = [index for index in columns if plainness(index) == max(map(plainness, columns))]
        if not best:
            return None
        # The numbers 0 and 1 in a list of the classes are not the files 0.png and 1.png.
        is_short = not self.whole and 3 * len(table.lines) < len(matcher.images)
        is_class_list = table.name.rpartition("/")[2] in class_lists.USUAL_NAMES
        are_numbers = all(class_lists.WHOLE_NUMBER.fullmatch(row[best[0]]) for row in table.sample)
        if are_numbers and (is_class_list or (is_short and split_of_file(table.name) is None)):
            return None
        differing = [index for index in best[1:] if files_in(index) != files_in(best[0])]
        only_one(table, "path", [best[0], *differing])
        return Listing(table, matcher, best[0])

    def _with_truth(self, listing: Listing) -> Listing:
        table, findings = listing.table, self.findings
        asked = findings.flag("label_column", table.header) or ""
        if re.fullmatch("folder[1-9]", asked):
            return listing
        names = [asked] if table.called(asked) is not None else asked.split(",")
        truth = [index for index in map(table.called, names) if index is not None]
        spoken_for = [listing.path, *tag_columns(table, findings).values()]
        if len(truth) == len(names):
            findings.flags_used.add("label_column")
        else:
            roles = TRUTH_ROLES.get(self.wanted, ("label",))
            usual = [only_one(table, role, table.usual(role, spoken_for)) for role in roles]
            if table.form == LABEL_STUDIO:
                usual.insert(0 if self.wanted == "masks" else len(usual), table.called(REGIONS))
            truth = [index for index in usual if index is not None][:1]
        is_named, others = bool(truth), []
        if not truth:
            taken = [*spoken_for, *Roles.columns(table, findings, [listing.path])]
            taken.append(study_column(table, findings))
            others = [i for i, name in enumerate(table.header) if name and not is_id(name)]
            others = [index for index in others if index not in taken and any(table.cells(index))]
            marks = (yes_or_no(cells[index]) for cells in table.sample for index in others)
            if self.wanted == "findings":
                free = [i for i in range(len(table.header)) if i not in taken]
                truth = mark_columns(table, free) or (others if len(others) == 1 else [])
                others = [] if truth else others
            elif len(others) == 1 or None not in marks:
                truth, others = others, []
        # A competition's table of test images has the column, and nothing in it.
        first = next((c for index in truth for c in table.cells(index) if c not in NO_VALUE), None)
        if first is None:
            return replace(listing, others=tuple(others))
        holds: Kind = "classes"
        if table.header[truth[0]] == REGIONS:
            has_outlines = '"points"' in first or '"rle"' in first
            holds = "masks" if has_outlines and self.wanted != "findings" else "findings"
        elif PICTURE_NAME.search(first) or truth[0] in table.usual("mask"):
            holds, is_named = "masks", True
        elif self.wanted == "findings":
            holds = "findings"
        elif self.wanted == "values" or (truth[0] in table.usual("value") and self.wanted != holds):
            holds = "values"
        return replace(listing, truth=tuple(truth), holds=holds, is_named=is_named)

    def complete(self, listings: list[Listing], found: list[Sample]) -> list[Sample]:
        """The samples of these tables and those `found` otherwise, in order of name.

        What a table says of an image comes first. Those left without a truth are not used.
        """
        findings = self.findings
        roles = Roles.of_all(findings, [(each.table, each.path, each.truth) for each in listings])
        listed: list[Sample] = []
        for listing, own in zip(listings, roles, strict=True):
            table = listing.table
            says = (own.split, own.group, own.study, own.sampling, split_of_file(table.name))
            if listing.truth or self.whole or own.tags or any(each is not None for each in says):
                findings.notes += own.describe({"files": [listing.path], "labels": listing.truth})
                listed += listing.samples(own, findings)
        origins = {sample.origin for sample in (*listed, *found)}
        by_path = splits_of_paths({_without_ending(origin) for origin in origins - {""}})
        by_origin = {name: by_path.get(_without_ending(name), Split.UNASSIGNED) for name in origins}
        with_column = {own.table.name for own in roles if own.split is not None}
        if len(set(by_path.values())) > 1:
            for sample in (*listed, *found):
                if sample.origin not in with_column:
                    sample.split = by_origin[sample.origin]

        samples = _merged(listed)
        for sample in found:
            own_row = samples.get(sample.name)
            if own_row:
                own_row.truth = own_row.truth or sample.truth
                own_row.split = sample.split if own_row.split < 0 else own_row.split
            elif not any(each.table.name == self.whole for each in listings):
                samples[sample.name] = sample
        labelled = [samples[name] for name in sorted(samples) if samples[name].truth]
        # Class folders have had their splits read with their classes.
        is_by_folders = not listed and all(isinstance(x.truth, str) and not x.origin for x in found)
        if not (with_column or is_by_folders):
            _add_named_splits(labelled, by_origin)
        return labelled


def _without_ending(origin: str) -> str:
    file_name, _, sheet = origin.partition(":")
    return posixpath.join(posixpath.splitext(file_name)[0], sheet).rstrip("/")


def _merged(listed: list[Sample]) -> dict[str, Sample]:
    """One sample for each file. Rows may add to each other, but not disagree."""
    merged: dict[str, Sample] = {}
    for sample in listed:
        first = merged.setdefault(sample.name, sample)
        if first is sample:
            continue
        said = (
            {first.truth, sample.truth} - {""},
            {first.split, sample.split} - {Split.UNASSIGNED},
            {first.group, sample.group} - {""},
            {first.part, sample.part} - {""},
            {first.study, sample.study} - {""},
        )
        if any(len(values) > 1 for values in said):
            raise DataError(
                f"{sample.origin}, line {sample.line}: '{sample.name}' is listed before, in "
                f"{first.origin} on line {first.line}, with another label, split, group, study "
                "or tag."
            )
        if not first.truth:
            first.truth, first.origin, first.line = sample.truth, sample.origin, sample.line
        first.split, first.group = max(first.split, sample.split), first.group or sample.group
        first.part, first.study = first.part or sample.part, first.study or sample.study
        first.reviewed &= sample.reviewed
    return merged


def _add_named_splits(samples: list[Sample], by_origin: dict[str, Split]) -> None:
    """From the images' folders, or else from the name of the file that lists them."""
    by_place = splits_of_paths({sample.name.rpartition("/")[0] for sample in samples})
    for sample in samples:
        folder = sample.name.rpartition("/")[0]
        of_folder = by_place[folder]
        # The folder `train` may hold the class of that name.
        if of_folder >= 0 and folded(folder.rpartition("/")[2]) == folded(str(sample.truth)):
            outer = folder.rpartition("/")[0]
            of_folder = splits_of_paths({outer})[outer]
        if sample.split < 0:
            sample.split = of_folder if of_folder >= 0 else by_origin[sample.origin]
    # One name for everything says what the user has, not how to split it.
    if len({sample.split for sample in samples}) == 1:
        for sample in samples:
            sample.split = Split.UNASSIGNED
