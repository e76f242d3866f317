"""A confusion matrix as a picture."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from lockstep.trainers.media import Image, Medium

_MOST_NAMED, _MOST_CELLS = 40, 1000
_CELL, _MARGIN = 36, 130


class ConfusionMatrix(Medium):
    """A row for each true class and a column for each predicted one, shaded by the share of the row."""

    suffix = "png"

    def __init__(self, pairs: Tensor, names: Sequence[Any] | None) -> None:
        """`pairs` has the true and the predicted index of each row. A negative true one is left out."""
        true, predicted = pairs[pairs[:, 0] >= 0].numpy().T
        classes = max(len(names or ()), 1 + max(true.max(initial=0), predicted.max(initial=0)))
        cells = min(classes, _MOST_CELLS)  # Beyond that, neighbouring classes share one.
        places = true * cells // classes * cells + predicted * cells // classes
        self.counts = np.bincount(places, minlength=cells**2).reshape(cells, cells)
        self._names = [*map(str, names or ()), *map(str, range(len(names or ()), cells))]

    @cached_property
    def data(self) -> bytes:  # type: ignore[override]
        from PIL import Image as Pillow
        from PIL import ImageDraw

        counts, cells = self.counts, len(self.counts)
        shares = counts / np.maximum(1, counts.sum(1, keepdims=True))
        shades = Pillow.fromarray((255 - np.sqrt(shares)[..., None] * [235, 180, 100]).astype(np.uint8))
        if cells > _MOST_NAMED:
            return Image(shades.resize((_MOST_CELLS // cells * cells,) * 2, Pillow.Resampling.NEAREST)).data
        side = cells * _CELL
        names = Pillow.new("RGB", (_MARGIN, side), "white")
        for row, name in enumerate(self._names):
            ImageDraw.Draw(names).text(
                (_MARGIN - 4, (row + 0.5) * _CELL), " ".join(name.split())[:22], "black", anchor="rm"
            )
        picture = Pillow.new("RGB", (_MARGIN + side,) * 2, "white")
        picture.paste(names, (0, 0))
        picture.paste(names.rotate(90, expand=True), (_MARGIN, side))
        picture.paste(shades.resize((side, side), Pillow.Resampling.NEAREST), (_MARGIN, 0))
        draw = ImageDraw.Draw(picture)
        draw.text((4, side + 8), "rows: true\ncolumns: predicted", "gray")
        for row, column in np.argwhere(counts).tolist():
            middle = (_MARGIN + (column + 0.5) * _CELL, (row + 0.5) * _CELL)
            draw.text(middle, str(counts[row, column]), "white" if shares[row, column] > 0.4 else "black", anchor="mm")
        return Image(picture).data
