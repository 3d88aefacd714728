"""Which class each value of a set of masks stands for."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from demur.core.errors import DataError
from demur_training.data.request import some
from demur_training.data.segmentation.mask_files import COLOUR, Contents, read_value, value_text

BACKGROUND = "background"
BINARY = (BACKGROUND, "foreground")
WHITE = 255
# Among this many masks or more, a value that only one holds is taken for a slip.
ENOUGH_TO_DOUBT = 8
MOST_MIDTONES = 0.1
ADVICE = "Pass --ignore-value {} if such pixels do not count, or else list it in a --legend file."


@dataclass(frozen=True)
class Census:
    """How many of `masks` hold each value, apart from the `ignored` ones."""

    masks: int
    holding: Mapping[int, int]
    ignored: frozenset[int]
    # 0 and 255 are all that nearly every mask holds, apart from any blur.
    black_and_white: bool
    smoothed: bool
    # Some masks hold 0 and 1, and the others 0 and 255.
    mixed: bool
    # The user has said which values to ignore, so 255 is ignored only if it is among them.
    told: bool

    @classmethod
    def of(cls, contents: Sequence[Contents], ignored: Collection[int] | None) -> "Census":
        sets = [set(each.values).difference(ignored or ()) for each in contents]
        holding = Counter(value for values in sets for value in values)
        smoothed = (
            len(holding) > 16
            and all(0 <= value <= WHITE for value in holding)
            and sum(value >= 224 for value in holding) > 3
            and sum(each.midtones for each in contents) < MOST_MIDTONES * len(contents)
        )
        marked = [values for values in sets if values - {0}]
        impure = sum(not values <= {0, WHITE} for values in marked)
        pure = WHITE in holding and (10 * impure <= len(marked) or impure == 1 < len(marked) - 1)
        mixed = holding.keys() == {0, 1, WHITE} and not any({1, WHITE} <= each for each in sets)
        told = ignored is not None
        return cls(
            len(sets), holding, frozenset(ignored or ()), pure or smoothed, smoothed, mixed, told
        )

    @property
    def usual(self) -> list[int]:
        """The values in order, without any that lies apart from the others in just one mask."""
        return [
            value
            for value, count in sorted(self.holding.items())
            if count > 1
            or self.masks < ENOUGH_TO_DOUBT
            or value in (0, WHITE)
            or (value < COLOUR and value - 1 in self.holding)
        ]

    def legend(self, names: Mapping[int, str], classes: Iterable[str]) -> "Legend":
        if self.mixed and not self.told and WHITE not in names:
            raise DataError(
                f"{self.holding[1]:,} masks hold 0 and 1, and {self.holding[WHITE]:,} hold 0 and "
                f"255. {ADVICE.format(WHITE)}"
            )
        void = self.ignored if self.told or WHITE in names else self.ignored | {WHITE}
        return Legend(tuple(classes), {**names, **dict.fromkeys(void)}, self)

    def two_classes(self, classes: Sequence[str]) -> "Legend":
        levels = self.holding if self.smoothed else (0, WHITE)
        return self.legend({level: classes[level > 127] for level in levels}, classes)


@dataclass(frozen=True, eq=False)
class Legend:
    classes: tuple[str, ...]
    # None for a value whose pixels do not count. A value that is not here is unknown.
    names: Mapping[int, str | None]
    census: Census
    # Nothing names the classes, so a model or --classes may.
    numbered: bool = False

    @classmethod
    def guessed(cls, census: Census) -> "Legend":
        """Each value is a class that is named after it, unless there are only two."""
        values = census.usual
        if census.black_and_white:
            return replace(census.two_classes(BINARY), numbered=True)
        # 255 beside small numbers marks what to ignore. Beside 128, it is one more grey level.
        if not census.told and all(value < 64 or value - 1 in values for value in values[:-1]):
            values = [value for value in values if value != WHITE]
        names = {value: value_text(value) for value in values}
        if values in ([0], [0, *values[-1:]]):
            return replace(
                census.legend(dict(zip(values, BINARY, strict=False)), BINARY), numbered=True
            )
        if 0 in names and values[-1] >= COLOUR:
            names[0] = BACKGROUND
        return replace(census.legend(names, names.values()), numbered=True)

    @classmethod
    def declared(cls, census: Census, names: Mapping[int, str]) -> "Legend":
        kept = {value: name for value, name in names.items() if value not in census.ignored}
        classes = tuple(dict.fromkeys(kept.values()))
        if census.black_and_white and len(classes) == 2 and kept.keys() in ({0, 1}, {0, WHITE}):
            return census.two_classes([kept[value] for value in sorted(kept)])
        return census.legend(kept, classes)

    @property
    def held(self) -> set[str]:
        """The classes that some mask holds."""
        return {name for value in self.census.holding if (name := self.names.get(value))}

    def named(self, classes: Sequence[str]) -> "Legend":
        """For a model with these classes: matched by name, or else given to the values in order."""
        if not (lacking := sorted(self.held.difference(classes))):
            return replace(self, classes=tuple(classes))
        if not self.numbered:
            raise DataError(
                f"The masks have the class '{lacking[0]}', which the model lacks; "
                f"it knows {some(list(classes), 30)}."
            )
        census = self.census
        values = [value for value, name in sorted(self.names.items()) if name]
        own_values = list(map(read_value, classes[1:] if classes[0] == BACKGROUND else classes))
        if None not in own_values and not census.black_and_white:
            # The model's classes are named after the values of its own masks.
            names = {read_value(name) or 0: name for name in classes}
        elif census.black_and_white or (self.classes == BINARY and len(classes) == 2):
            if len(classes) != 2:
                raise DataError(
                    f"The masks are black and white, which are two classes, but {len(classes)} "
                    f"are named: {some(list(classes), 10)}. Name the background first."
                )
            renamed = dict(zip(self.classes, classes, strict=True))
            names = {value: renamed[name] for value, name in self.names.items() if name}
        else:
            names = _dealt(values, classes)
        return census.legend(names, classes).checked()

    def checked(self) -> "Legend":
        """Stop in one line at a value that most masks hold. A rarer one is named mask by mask."""
        census = self.census
        for value, count in sorted(census.holding.items()):
            if value not in self.names and count > max(3, census.masks / 2):
                raise DataError(
                    f"{count:,} of {census.masks:,} masks hold {value_text(value)}, which is none "
                    f"of the {len(self.classes)} classes. {ADVICE.format(_quoted(value))}"
                )
        return self

    def describe(self) -> str:
        held = sorted(self.census.ignored.union(self.census.holding).intersection(self.names))
        named = {value: name for value in held if (name := self.names[value])}
        if self.census.smoothed and len(self.held) == 2:
            dark, light = named[min(named)], named[max(named)]
            meanings = f"smoothed or saved as JPEG, so up to 127 is {dark}, and above it {light}"
        elif all(value_text(value) == name for value, name in named.items()):
            meanings = f"the classes are {some(list(named.values()), 12)}"
        else:
            meanings = some([f"{value_text(value)} is {name}" for value, name in named.items()], 12)
        ignored = [value_text(value) for value in held if value not in named]
        return f"Mask values: {meanings}." + (f" Ignored: {some(ignored)}." if ignored else "")


def _dealt(values: Sequence[int], classes: Sequence[str]) -> dict[int, str]:
    """One name for each value in order, or else the names by their numbers from 0."""
    if len(values) == len(classes) and values[-1] < COLOUR:
        return dict(zip(values, classes, strict=True))
    if values[-1] >= COLOUR or (values[0] > 0 and len(values) < len(classes)):
        raise DataError(
            f"The masks hold {some(list(map(value_text, values)), 6)}, and nothing says which of "
            f"the {len(classes)} classes each is. List them in a --legend file, with lines such "
            f"as '{classes[-1]},{value_text(values[-1])}'."
        )
    return dict(enumerate(classes))


def unknown_value(value: int) -> str:
    return f"holds {value_text(value)}, which is no class. {ADVICE.format(_quoted(value))}"


def _quoted(value: int) -> str:
    """A shell takes a bare # for the start of a comment."""
    return f"'{value_text(value)}'" if value >= COLOUR else str(value)
