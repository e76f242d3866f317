"""Pictures with masks, and the metrics of segmentation."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from samples import flat, image_bytes, lists, save, stored_rows, trainer_of
from torchmetrics.segmentation import DiceScore

import lockstep as ls

MASK = np.array([[0, 0, 0, 200, 200, 200]] * 2 + [[1, 1, 1, 0, 0, 0]] * 2, np.uint8)
PNG = image_bytes(MASK)


def pair(mask=PNG, name="a.png", **options):
    save("images/a.jpg", image_bytes(flat(9), "JPEG"))
    save(f"masks/{name}", mask)
    return ls.read("images", masks="masks", **options)


def in_palette():
    image = Image.fromarray(MASK)
    image.putpalette([value for index in range(256) for value in (255 - index, 0, 7)])
    return image


@pytest.mark.parametrize(
    ("image", "values"),
    [
        (MASK, {200: -100}),
        (MASK.astype(np.uint16) * 300, {300: 1, 60000: -100}),
        (MASK[..., None].repeat(3, 2), {200: -100}),
        (in_palette(), {200: -100}),
        (in_palette(), {(255, 0, 7): 0, (254, 0, 7): 1, (55, 0, 7): -100}),
    ],
)
def test_a_mask_gives_indices_however_it_is_stored(image, values):
    label = stored_rows(pair(image_bytes(image), mask_values=values))["label"]
    assert label.dtype == torch.int64 and label.tolist() == [np.where(MASK == 200, -100, MASK.astype(int)).tolist()]


def test_masks_go_by_name_and_folders_are_no_classes():
    for number, (picture, mask) in enumerate(
        {"x/1.png": "x/1_mask.png", "x/10.png": "x/10.bmp", "2.png": "2.png"}.items()
    ):
        save(f"images/{picture}", image_bytes(flat(number)))
        save(f"masks/{mask}", image_bytes(flat(number)[..., 0], Path(mask).suffix[1:]))
    save("masks/spare.png", PNG)
    data = ls.read("images", masks="masks")
    rows = stored_rows(data)
    assert not data.classes and rows["path"] == ["2.png", "x/1.png", "x/10.png"]
    assert rows["label"].equal(rows["image"][:, 0].long())


def test_a_size_cuts_both_alike_and_blends_no_indices():
    large = np.kron(MASK, np.ones((10, 10), np.uint8))
    save("images/a.png", image_bytes(large))
    save("masks/a.png", image_bytes(large))
    rows = stored_rows(ls.read("images", masks="masks", size=(14, 10)))
    assert rows["label"].unique().tolist() == [0, 1, 200]
    assert ((rows["label"] == 200) == (rows["image"][:, 0] > 100)).all()


@pytest.mark.parametrize("format", ["JPEG", "TIFF"])
def test_a_mask_fits_its_picture_once_that_is_upright(format):
    exif = Image.Exif()
    exif[0x0112] = 6
    save(f"images/a.{format}", image_bytes(flat(9, 6, 4), format, exif=exif))
    save("masks/a.png", PNG)
    rows = stored_rows(ls.read("images", masks="masks"))
    assert rows["image"].shape[2:] == rows["label"].shape[1:] == (4, 6)


def test_an_edited_mask_reaches_the_cache_and_a_damaged_one_can_be_skipped():
    for value in (1, 2):
        data = pair(image_bytes(flat(value)[..., 0])).map(lambda row: {"most": row["label"].max()})
        assert lists(data)["most"] == [value]
    save("images/b.png", PNG)
    save("masks/b.png", b"damaged")
    assert lists(pair(skip_bad=True))["path"] == ["a.jpg"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pair(name="b.png"), r"a\.jpg has no masks in .*named a\.png or a_mask\.png"),
        (lambda: (pair(), pair(name="a_mask.png")), "has 2 masks"),
        (lambda: pair(image_bytes(MASK.T), size=4), r"a\.jpg has the size \(6, 4\) .*a\.png has \(4, 6\)"),
        (lambda: pair(image_bytes(MASK, "JPEG"), "a.jpg"), "Save the masks as PNG"),
        (lambda: pair(image_bytes(in_palette().convert("RGB"))), r"the colour \(55, 0, 7\).*mask_values"),
        (lambda: pair(mask_values={"red": 1}), "Give an index for each"),
        (lambda: pair(classes=["a"]), "Leave it out"),
        (lambda: (pair(), ls.read("masks", masks="masks")), "holds the masks too"),
        (lambda: (pair(), ls.read("images", mask_values={255: 1})), "Give their folder as masks="),
    ],
)
def test_refusals(make, message):
    with pytest.raises(ls.Refused, match=message):
        stored_rows(make)


def segmenter(logits, labels, **fields):
    class Given(ls.Classification):
        def build_model(self):
            return torch.nn.PReLU(init=1.0)

    data = {"x": logits, "label": labels}
    return trainer_of({"train": data, "val": data}, Given, train_for="1step", first_eval="0step", **fields)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("input_format", ["index", "one-hot"])
def test_dice_is_of_whole_pictures_without_the_pixels_that_do_not_count(channels, input_format):
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(7, channels, 5, 6, generator=generator)
    labels = torch.randint(max(2, channels), (7, 5, 6), generator=generator)
    labels[:, 0] = -100
    said, true = (logits.argmax(1) if channels > 1 else logits[:, 0] > 0)[:, 1:], labels[:, 1:]
    expected = [
        2 * ((said == c) & (true == c)).sum((1, 2)) / ((said == c).sum((1, 2)) + (true == c).sum((1, 2)))
        for c in (range(channels) if channels > 1 else [1])
    ]
    metrics = {"dice": DiceScore(channels, average="macro", input_format=input_format)}
    run = ls.fit(segmenter(logits, labels, metrics=metrics, multilabel=channels == 1, micro_batch=3))
    first = next(row["value"] for row in run.history.to_pylist() if row["name"] == "dice")
    assert first == pytest.approx(torch.stack(expected).mean().item())


def test_labels_may_have_a_channel():
    logits, labels = torch.randn(4, 3, 5, 6), torch.randint(3, (4, 5, 6))
    assert ls.fit(segmenter(logits, labels[:, None])).metrics == ls.fit(segmenter(logits, labels)).metrics


@pytest.mark.parametrize("channels", [1, 2])
def test_masks_of_255_are_refused_with_the_way_out(channels):
    with pytest.raises(ls.Refused, match=r"255.*mask_values="):
        ls.fit(segmenter(torch.randn(4, channels, 5, 6), torch.full((4, 5, 6), 255), multilabel=channels == 1))
