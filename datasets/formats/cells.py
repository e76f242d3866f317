"""Decides the type of a CSV column from all of its cells, and converts them."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lockstep.datasets.errors import Refused

_MISSING = ("", "na", "n/a", "nan", "-nan", "null", "#n/a", "<na>", "none", r"\n")
_FORMS = {
    "bool": r"(?i)^(true|false)$",
    "int": r"^[-+]?\d+$",
    "padded": r"^0\d+$",
    "long": r"^[-+]?\d{19,}$",
    "point": r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)$",
    "comma": r"(?i)^[-+]?((\d+,?\d*|,\d+)(e[-+]?\d+)?|inf|infinity)$",
    "commas between": r"^[-+]?([1-9]\d{0,2}(,\d{3})+(\.\d*)?|\d{1,3}\.\d+|\d+)$",
    "points between": r"^[-+]?([1-9]\d{0,2}(\.\d{3})+(,\d*)?|\d{1,3},\d+|\d+)$",
    # With a currency, a percent sign, brackets, spaces or a typographic minus.
    "dressed": r"^\(?[-+\x{2212}]?\p{Sc}?\p{Zs}?[-+\x{2212}]?[.,]?\d+([.,'\x{2019}\p{Zs}]\d{3})*([.,]\d*)?"
    r"\p{Zs}?[%\p{Sc}]?\)?-?$",
}
_ROWS_TO_MATCH = 100
_PLAIN = {"int": (b"0123456789-", pa.int64()), "point": (b"0123456789-.eE+", pa.float64())}
_ALL_OR_NOTHING = ("commas between", "points between")


@dataclass
class Tally:
    """How many of a column's cells have each form, and the first that does not."""

    cells: int = 0
    counts: dict[str, int] = field(default_factory=lambda: dict.fromkeys(_FORMS, 0))
    others: dict[str, str] = field(default_factory=dict)
    numbers: int = 0
    first_gap: str | None = None
    points_are_doubtful: bool = False

    @property
    def has_decimal_commas(self) -> bool:
        return self.counts["comma"] == self.cells > max(self.counts["int"], self.counts["commas between"])

    def add(self, cells: pa.Array, path: str, first_row: int, separator: str) -> None:
        """`first_row` counts from 1, below the header."""
        self.points_are_doubtful |= separator == ";"
        self._match(cells[:_ROWS_TO_MATCH], path, first_row)
        rest = cells[_ROWS_TO_MATCH:]
        # Most columns are plain numbers, and a cast tells that far sooner than the patterns.
        if _plain(rest, "int") is not None and not _has_codes(rest):
            forms = ["int", "point", "comma", *_ALL_OR_NOTHING]
        elif self.others.keys() >= {"int", "comma"} and _plain(rest, "point") is not None:
            forms = ["point"]
            for form in _ALL_OR_NOTHING:
                if form not in self.others:
                    self._count(
                        form, pc.match_substring_regex(rest, _FORMS[form]), rest, path, first_row + _ROWS_TO_MATCH
                    )
        else:
            return self._match(rest, path, first_row + _ROWS_TO_MATCH)
        self.counts |= {form: self.counts[form] + len(rest) for form in forms}
        self.numbers += len(rest)
        self.cells += len(rest)
        if len(rest):
            self.others.setdefault("bool", f"{rest[0].as_py()!r} in row {first_row + _ROWS_TO_MATCH} of {path}")

    def _match(self, cells: pa.Array, path: str, first_row: int) -> None:
        present = _present(cells)
        if present.null_count and not self.first_gap:
            self.first_gap = f"row {first_row + pc.index(present.is_null(), True).as_py()} of {path}"
        matches: dict[str, pa.BooleanArray] = {}
        for form, pattern in _FORMS.items():
            if form in ("point", "comma") and not matches["int"].false_count:
                matches[form] = matches["int"]
            elif form == "dressed" and not matches["point"].false_count:
                matches[form] = matches["point"]
            elif form not in self.others or form not in _ALL_OR_NOTHING:
                matches[form] = pc.match_substring_regex(present, pattern)
        for form, match in matches.items():
            self._count(form, match, present, path, first_row)
        self.numbers += max(matches[form].true_count for form in ("point", "comma", "dressed"))
        self.cells += len(present) - present.null_count

    def _count(self, form: str, match: pa.BooleanArray, cells: pa.Array, path: str, first_row: int) -> None:
        self.counts[form] += match.true_count
        if match.false_count and form not in self.others:
            at = pc.index(match, False).as_py()
            self.others[form] = f"{cells[at].as_py()[:60]!r} in row {first_row + at} of {path}"

    def decide(self, name: str, given: type | None, decimal: str | None) -> str:
        """One of "text", "bool", "int", "point" and "comma"."""
        fits = {form for form, count in self.counts.items() if count == self.cells}
        as_text = f"types={{{name!r}: str}}"
        if given is str or (given is None and (not self.cells or (self.counts["long"] and "int" in fits))):
            return "text"
        if given is None and "int" in fits and self.counts["padded"]:  # Codes, whose zeros a number would lose.
            return "text"
        if given is int and self.counts["long"]:
            raise Refused(f"Column {name!r} has numbers of 19 digits or more. Give {as_text}, or float.")
        for form, kind in (("int", int), ("bool", bool)):
            if form in fits and given in (None, kind):
                return form

        point = decimal != "," and bool(fits & {"point", "commas between"})
        comma = decimal != "." and bool(fits & {"comma", "points between"})
        if point and comma and "int" not in fits and ("point" not in fits or self.points_are_doubtful):
            raise Refused(
                f"Column {name!r} has {self.others['int']}, whose mark may stand for decimals or for thousands. "
                "Give decimal='.' or decimal=',' for the one that marks decimals."
            )
        if (point or comma) and given in (None, float):
            return "point" if point else "comma"
        if given is None and 2 * max(self.numbers, self.counts["bool"]) <= self.cells:
            return "text"
        is_bool = given is bool or (given is None and self.counts["bool"] > self.numbers)
        form = "bool" if is_bool else "int" if given is int else "comma" if self._commas(decimal) else "point"
        raise Refused(
            f"Column {name!r} has {self.others.get(form, self.others['int'])}, which is no "
            f"{'truth value' if is_bool else 'whole number' if given is int else 'plain number'}. "
            f"Correct it, give {as_text} if the column is text, or leave it out with columns=[...]."
        )

    def _commas(self, decimal: str | None) -> bool:
        return decimal == "," or (not decimal and self.counts["comma"] > self.counts["point"])


def convert(cells: pa.Array, form: str) -> pa.Array:
    """The cells in the form that `Tally.decide` chose."""
    if form == "text":
        return cells.cast(pa.large_string())
    if form in _PLAIN and (numbers := _plain(cells, form)) is not None:
        return numbers
    present = _present(cells)
    if form == "bool":
        return pc.utf8_lower(present).cast(pa.bool_())
    if form == "int":
        return pc.ascii_ltrim(present, "+").cast(pa.int64())
    plain = pc.replace_substring(present, "," if form == "point" else ".", "")
    return (pc.replace_substring(plain, ",", ".") if form == "comma" else plain).cast(pa.float64())


def _plain(cells: pa.Array, form: str) -> pa.Array | None:
    """The numbers, if each cell has only what a program would write."""
    characters, kind = _PLAIN[form]
    offsets = np.frombuffer(cells.buffers()[1], np.int32, len(cells) + 1, 4 * cells.offset)
    if bytes(memoryview(cells.buffers()[2] or b"")[offsets[0] : offsets[-1]]).translate(None, characters):
        return None
    try:
        return cells.cast(kind)
    except pa.ArrowInvalid:
        return None


def _has_codes(cells: pa.Array) -> bool:
    lengths = pc.binary_length(cells)
    padded = pc.and_(pc.starts_with(cells, "0"), pc.greater(lengths, 1))
    return bool(padded.true_count or pc.greater(lengths, 18).true_count)


def _present(cells: pa.Array) -> pa.Array:
    """Trimmed, and null where a number would be missing."""
    cells = pc.utf8_trim_whitespace(cells)
    missing = pc.is_in(pc.ascii_lower(cells), pa.array(_MISSING))
    return pc.if_else(missing, None, cells) if missing.true_count else cells
