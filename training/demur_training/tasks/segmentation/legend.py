"""Which class each value of a set of masks stands for."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from demur.cells import clean_text, some, squashed
from demur.core.errors import DataError
from demur_training.data.class_lists import HEX_COLOUR, WHOLE_NUMBER
from demur_training.tasks.segmentation.mask_pixels import COLOUR, colour_value, value_text

BACKGROUND = "background"
BINARY = (BACKGROUND, "foreground")
WHITE = 255
# Among this many masks or more, a value that only one holds is taken for a slip.
ENOUGH_TO_DOUBT = 8


@dataclass(frozen=True, eq=False)
class Legend:
    # How many of the `masks` hold each value, apart from those that the user said to ignore.
    masks: int
    holding: Mapping[int, int]
    # None if the user said nothing, and 255 is then ignored unless it is a class.
    ignored: frozenset[int] | None
    # 0 and 255 are all that nearly every mask holds.
    black_and_white: bool
    # Some masks hold 0 and 1, and the others 0 and 255.
    mixed: bool
    classes: tuple[str, ...] = ()
    # A value that is neither here nor ignored is unknown.
    names: Mapping[int, str] = field(default_factory=dict)
    # Nothing names the classes, so a model or --classes may.
    numbered: bool = False

    @classmethod
    def of(cls, values: Iterable[Iterable[int]], ignored: Collection[int] | None) -> "Legend":
        """With no classes yet, from the values of each mask."""
        sets = [set(own).difference(ignored or ()) for own in values]
        holding = Counter(value for own in sets for value in own)
        marked = [own for own in sets if own - {0}]
        impure = sum(not own <= {0, WHITE} for own in marked)
        pure = WHITE in holding and (10 * impure <= len(marked) or impure == 1 < len(marked) - 1)
        mixed = holding.keys() == {0, 1, WHITE} and not any({1, WHITE} <= own for own in sets)
        return cls(len(sets), holding, None if ignored is None else frozenset(ignored), pure, mixed)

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

    def knows(self, value: int) -> bool:
        return value in self.names or value in ({WHITE} if self.ignored is None else self.ignored)

    def declaring(self, names: Mapping[int, str], classes: Iterable[str] = ()) -> "Legend":
        """With these names for the values. The classes are in their order unless they are given."""
        names = {value: name for value, name in names.items() if value not in (self.ignored or ())}
        if self.black_and_white and names.keys() == {0, 1}:
            names = {0: names[0], WHITE: names[1]}
        if self.mixed and self.ignored is None and WHITE not in names:
            raise DataError(
                f"{self.holding[1]:,} masks hold 0 and 1, and {self.holding[WHITE]:,} hold 0 and "
                f"255. {advice(WHITE)}"
            )
        classes = tuple(dict.fromkeys(classes or names.values()))
        legend = replace(self, classes=classes, names=names, numbered=False)
        # A value that most masks hold stops in one line. A rarer one is named mask by mask.
        for value, count in sorted(self.holding.items()):
            if not legend.knows(value) and count > max(3, self.masks / 2):
                raise DataError(
                    f"{count:,} of {self.masks:,} masks hold {value_text(value)}, which is none "
                    f"of the {len(classes)} classes. {advice(value)}"
                )
        return legend

    def after_its_values(self) -> "Legend":
        """Each value is a class that is named after it, unless there are only two."""
        values = [0, WHITE] if self.black_and_white else self.usual
        # 255 beside small numbers marks what to ignore. Beside 128, it is one more grey level.
        are_small = all(value < 64 or value - 1 in values for value in values[:-1])
        if self.ignored is None and are_small and not self.black_and_white:
            values = [value for value in values if value != WHITE]
        if values in ([0], [0, *values[-1:]]):
            legend = self.declaring(dict(zip(values, BINARY, strict=False)), BINARY)
            return replace(legend, numbered=True)
        names = {value: value_text(value) for value in values}
        if 0 in names and values[-1] >= COLOUR:
            names[0] = BACKGROUND
        return replace(self.declaring(names), numbered=True)

    def named(self, classes: Sequence[str]) -> "Legend":
        """For a model with these classes: matched by name, or else given to the values in order."""
        held = {self.names[value] for value in self.holding if value in self.names}
        lacking, values = sorted(held.difference(classes)), sorted(self.names)
        if not lacking:
            return replace(self, classes=tuple(classes))
        if not self.numbered:
            raise DataError(
                f"The masks have the class '{lacking[0]}', which the model lacks; "
                f"it knows {some(classes, 30)}."
            )
        if self.black_and_white and len(classes) != 2:
            raise DataError(
                f"The masks are black and white, which are two classes, but {len(classes)} "
                f"are named: {some(classes, 10)}. Name the background first."
            )
        own_values = list(map(read_value, classes[1:] if classes[0] == BACKGROUND else classes))
        if None not in own_values and not self.black_and_white:
            # The model's classes are named after the values of its own masks.
            return self.declaring({read_value(name) or 0: name for name in classes}, classes)
        if len(values) == len(classes) and (values[-1] < COLOUR or self.classes == BINARY):
            return self.declaring(dict(zip(values, classes, strict=True)))
        if values[-1] >= COLOUR or (values[0] > 0 and len(values) < len(classes)):
            raise DataError(
                f"The masks hold {some(list(map(value_text, values)), 6)}, and nothing says which "
                f"of the {len(classes)} classes each is. List them in a --legend file, with lines "
                f"such as '{classes[-1]},{value_text(values[-1])}'."
            )
        return self.declaring(dict(enumerate(classes)))

    def describe(self) -> str:
        held = sorted(filter(self.knows, {*self.holding, *(self.ignored or ())}))
        named = {value_text(value): self.names[value] for value in held if value in self.names}
        meanings = some([f"{text} is {name}" for text, name in named.items()], 12)
        if list(named) == list(named.values()):
            meanings = f"the classes are {some(list(named), 12)}"
        ignored = [value_text(value) for value in held if value not in self.names]
        return f"Mask values: {meanings}." + (f" Ignored: {some(ignored)}." if ignored else "")


def read_value(text: str) -> int | None:
    """From `11` or `#ff8000`. None if it is neither."""
    if HEX_COLOUR.fullmatch(text):
        return colour_value(*bytes.fromhex(text[1:]))
    return int(float(text)) if WHOLE_NUMBER.fullmatch(text) else None


def class_name(text: str) -> str:
    """Dice leaves out the background, so each tool's spelling of it becomes the same."""
    return BACKGROUND if squashed(text) == BACKGROUND else clean_text(text)


def advice(value: int) -> str:
    # A shell takes a bare # for the start of a comment.
    text = f"'{value_text(value)}'" if value >= COLOUR else value
    return f"Pass --ignore-value {text} if such pixels do not count, or list it in a --legend file."
