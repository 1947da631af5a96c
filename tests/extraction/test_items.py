"""Whatever else an item holds, its inputs and its label are found, or a message says what is unclear."""

import io
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, PngImagePlugin
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Subset, default_collate

from extract import Extractor, extract_activations
from skprobe.images.decoding import decode
from skprobe.messages import CalibrationWarning, in_shell
from tests.synthetic import strict_about_warnings

pytestmark = strict_about_warnings("THE NETWORK IS NEAR CHANCE", "The data has only", "No hidden layers")

ROWS = torch.randn(20, 4, generator=torch.Generator().manual_seed(0))
LABELS = [2, 0, 1, 1] * 5


class One(nn.Module):
    """This model has more classes than the data has rows, so that an index would pass for a label."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.head = nn.Linear(4, 30)

    def forward(self, x):
        return self.head(x)


class Optional(One):
    def forward(self, x, mask=None):
        return self.head(x if mask is None else x * mask.reshape(len(x), -1))


class Two(One):
    def forward(self, x, other):
        return self.head(x - other.reshape(len(x), -1))


class Open(One):
    def forward(self, pixel_values=None, labels=None, **kwargs):
        return self.head(pixel_values)


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = iter(items)

    def __iter__(self):
        return self.items


def items(form):
    return [form(x, y, row) for row, (x, y) in enumerate(zip(ROWS, LABELS, strict=True))]


def extracted(model, data, **options):
    return extract_activations(model, data, progress=False, device="cpu", **options)


def check(model, data, *arguments, labels=LABELS, **options):
    X, y = extracted(model, data, **options)
    assert_allclose(X.logits, model(*arguments).detach(), atol=1e-5)
    assert (None if y is None else y.tolist()) == labels


FORMS = {
    "index last": lambda x, y, row: (x, y, row),
    "index first": lambda x, y, row: (row, x, y),
    "index between": lambda x, y, row: (x, row, y),
    "label first": lambda x, y, row: (y, x),
    "path": lambda x, y, row: (x, y, f"{row}.jpg"),
    "path first": lambda x, y, row: [f"clips/{row}.wav", x, torch.tensor(y), np.int64(row)],
    "weight": lambda x, y, row: (x, y, 0.5),
    "metadata": lambda x, y, row: (x, y, {"site": row % 2}),
    "label in a dict": lambda x, y, row: (x, {"label": y, "id": f"row {row}"}),
    "label in a dict, and an index": lambda x, y, row: (x, {"target": y, "box": x}, row),
    "label beside a dict": lambda x, y, row: (x, y, {"label": 0}),
    "image": lambda x, y, row: {"image": x, "label": y},
    "ids": lambda x, y, row: {"image_id": 70 - row, "pixel_values": x, "labels": y, "path": f"{row}.png"},
}
HOLDERS = {
    "dataset": lambda data: data,
    "loader": lambda data: DataLoader(data, 3, shuffle=True),
    "own collate": lambda data: DataLoader(data, 3, collate_fn=lambda batch: default_collate(batch)),
    "stream": Stream,
    "stream of batches": lambda data: DataLoader(Stream(data), 1),
}


@pytest.mark.parametrize("holder", HOLDERS.values(), ids=HOLDERS)
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_the_input_and_the_label_are_found(form, holder):
    for model in (One(), Optional(), Open()):
        check(model, holder(items(form)), ROWS)


@pytest.mark.parametrize("keys", [("kind", "id"), ("label", "target")])
def test_a_dict_with_no_one_label_is_refused_by_its_keys(keys):
    data = items(lambda x, y, row: (x, dict.fromkeys(keys, y)))
    with pytest.raises(ValueError, match=f"keys '{keys[0]}', '{keys[1]}'.*Call just that one 'label'"):
        extracted(One(), data)
    check(One(), data, ROWS, labels=None, no_labels=True)


def test_advice_on_unlabelled_items_suits_the_user():
    data = items(lambda x, y, row: {"image": x, "kind": y})
    with pytest.raises(ValueError, match="pass no_labels=True if"):
        extracted(One(), data)
    with in_shell(), pytest.raises(ValueError, match="pass --no-labels if"):
        extracted(One(), data)


def test_parts_that_torch_cannot_collate_are_left_out():
    check(One(), items(lambda x, y, row: (x, y, Path(str(row)), None)), ROWS)


def test_an_index_is_known_through_a_subset():
    rows = [7, 3, 12, 5]
    check(Optional(), Subset(items(FORMS["index last"]), rows), ROWS[rows], labels=[LABELS[row] for row in rows])


@pytest.mark.parametrize("kind", [Two, Optional])
def test_a_second_input_reaches_the_model(kind):
    check(kind(), items(lambda x, y, row: (x, x + 1, y)), ROWS, ROWS + 1)
    check(kind(), items(lambda x, y, row: (x, x + 1, y, row)), ROWS, ROWS + 1)
    check(kind(), items(lambda x, y, row: (x, x + 1)), ROWS, ROWS + 1, labels=None, no_labels=True)


def test_a_required_integer_reaches_the_model():
    check(Two(), items(lambda x, y, row: (x, row % 2, y)), ROWS, torch.arange(20) % 2)
    check(Two(), items(lambda x, y, row: (x, row, y)), ROWS, torch.arange(20))
    check(Two(), items(lambda x, y, row: {"image": x, "other": row % 2, "y": y}), ROWS, torch.arange(20) % 2)


def test_an_input_that_counts_the_rows_is_still_the_input():
    check(nn.Sequential(nn.Embedding(20, 3)), items(lambda x, y, row: (row, y)), torch.arange(20))


def test_lists_of_numbers_are_rows():
    check(One(), items(lambda x, y, row: {"x": x.tolist(), "label": y}), ROWS)


def test_a_class_may_be_named_like_a_path():
    classes = [f"image/x.{number}" for number in range(30)]
    check(One(), items(lambda x, y, row: (x, classes[y])), ROWS, classes=classes)


def test_unlabelled_items():
    check(One(), items(lambda x, y, row: (x, f"{row}.jpg")), ROWS, labels=None)
    check(One(), items(lambda x, y, row: (row, x)), ROWS, labels=None)
    check(One(), items(lambda x, y, row: (x, row)), ROWS, labels=None, no_labels=True)


@pytest.mark.parametrize(
    ("kind", "form", "notice"),
    [
        (One, lambda x, y, row: (x, row), "counts the rows"),
        (Two, lambda x, y, row: (x, y, row), "counts the rows"),
        (One, lambda x, y, row: (x, y, f"case {row}"), "Part 1, counting from 0, is taken as the label"),
        (One, lambda x, y, row: (row + 50, x, y), "Part 2, counting from 0, is taken as the label"),
        (Optional, lambda x, y, row: (x, row % 2, y), "goes to the model as 'mask'"),
    ],
)
def test_a_reading_that_may_be_wrong_is_announced(kind, form, notice):
    with pytest.warns(CalibrationWarning, match=notice):
        extracted(kind(), items(form))


@pytest.mark.parametrize(
    ("kind", "form", "cause"),
    [
        (One, lambda x, y, row: (x, y, row % 2), "any of the parts 1, 2 may be the label"),
        (Open, lambda x, y, row: (x, y, row % 2), "any of the parts 1, 2 may be the label"),
        (One, lambda x, y, row: (x, x, y), r"2 inputs, for a model with forward\(x\)"),
        (Two, lambda x, y, row: (x, y), r"1 input, for a model with forward\(x, other\)"),
        (One, lambda x, y, row: {"a": x, "b": x, "label": y}, "do not match the model's forward"),
        (Optional, lambda x, y, row: {"x": x, "pad_mask": x, "label": y}, "do not match the model's forward"),
        (One, lambda x, y, row: {"image": x, "kind": y}, "not clear which is the label"),
        (One, lambda x, y, row: {"x": x, "label": y, "target": row % 2}, "not clear which is the label"),
        (One, lambda x, y, row: (x, torch.eye(3)[y], row), "For one-hot labels"),
        (One, lambda x, y, row: (x, 1 - torch.eye(3)[y]), "multi-label"),
        (One, lambda x, y, row: (x[: 2 + y], y), "cannot be stacked"),
        (One, lambda x, y, row: (x, y / 1 if row else np.nan), "Drop the rows that have no label"),
        (One, lambda x, y, row: ("gone.jpg", y), "The image gone.jpg cannot be read"),
        (One, lambda x, y, row: (), "items are empty"),
    ],
)
def test_an_unclear_item_is_refused_with_the_cause(kind, form, cause):
    with pytest.raises(ValueError, match=cause):
        extracted(kind(), items(form))


def test_three_arrays_are_not_three_items():
    with pytest.raises(TypeError, match="tuple of 3 arrays"):
        extracted(One(), (ROWS, np.array(LABELS), np.arange(20)))


PIXELS = np.random.default_rng(0).integers(256, size=(4, 9, 7, 3), dtype=np.uint8)
FACTORY = """
import numpy as np, torch
def prepare(image):
    return torch.tensor(np.array(image.resize((5, 5)), np.float32)).permute(2, 0, 1) / 128 - 1
def build():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Conv2d(3, 3, 5), torch.nn.Flatten()), prepare
"""


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Return the name of a model, four image files, and the model's logits for them."""
    folder = tmp_path_factory.mktemp("photos")
    (folder / "net.py").write_text(FACTORY)
    paths = [folder / f"{row}.png" for row in range(4)]
    for pixels, path in zip(PIXELS, paths, strict=True):
        Image.fromarray(pixels).save(path)
    exec(FACTORY, own := {})
    model, prepare = own["build"]()
    return f"{folder}/net.py:build", paths, model(torch.stack([prepare(Image.fromarray(p)) for p in PIXELS])).detach()


def saved(paths):
    np.savez(paths[0].with_name("data.npz"), X=PIXELS, y=LABELS[:4])
    return paths[0].with_name("data.npz")


def bare_copies(paths):
    for path in paths:
        path.with_suffix("").write_bytes(path.read_bytes())
    return [str(path.with_suffix("")) for path in paths]


IMAGES = {
    "paths": lambda paths: paths,
    "paths with no suffix": bare_copies,
    "samples": lambda paths: list(zip(map(str, paths), LABELS, strict=False)),
    "dicts of paths": lambda paths: [{"file": str(path), "label": 1} for path in paths],
    "PIL": lambda paths: list(map(Image.fromarray, PIXELS)),
    "PIL items": lambda paths: [(Image.fromarray(pixels), 1, row) for row, pixels in enumerate(PIXELS)],
    "PIL stream": lambda paths: Stream([{"image": Image.fromarray(pixels), "label": 1} for pixels in PIXELS]),
    "bytes": lambda paths: (PIXELS, LABELS[:4]),
    "list of bytes": lambda paths: list(PIXELS),
    "bytes, channels first": lambda paths: torch.tensor(PIXELS).permute(0, 3, 1, 2),
    "items of bytes": lambda paths: [(torch.tensor(pixels).permute(2, 0, 1), 1) for pixels in PIXELS],
    "npz": saved,
    "one file": lambda paths: str(paths[0]),
    "one image": lambda paths: Image.fromarray(PIXELS[0]),
}


@pytest.mark.parametrize("form", IMAGES)
def test_images_in_any_form_get_the_models_preprocessing(form, photos):
    model, paths, expected = photos
    X, _ = extracted(model, IMAGES[form](paths))
    assert_allclose(X.logits, expected[:1] if form.startswith("one") else expected, atol=1e-5)
    assert X.schema.provenance.preprocessing is not None


def test_an_extractor_takes_bytes(photos):
    assert_allclose(Extractor(photos[0]).transform(PIXELS).logits, photos[2], atol=1e-5)


def test_arrays_that_the_model_cannot_take_are_refused_by_their_cause(photos):
    with pytest.raises(ValueError, match="channels last.*neither resized nor normalised"):
        extracted(photos[0], PIXELS / 255)
    with pytest.raises(ValueError, match="a single one"):
        extracted(photos[0], PIXELS[0])
    with pytest.raises(ValueError, match="are uint8"):
        extracted(nn.Conv2d(9, 3, (7, 3)), PIXELS)


@pytest.mark.parametrize("stored", [False, True])
def test_bad_images_inside_a_table_are_skipped(stored, photos, tmp_path):
    model, paths, expected = photos
    images = [paths[0].read_bytes(), b"no image", None, paths[3].read_bytes()]
    table = pytest.importorskip("pandas").DataFrame({"image": images, "label": LABELS[:4]})
    with pytest.raises(ValueError, match="row 1 cannot be read.*skip.bad"):
        extracted(model, table)
    with pytest.warns(CalibrationWarning, match=r"\(2 in all\): row 1, row 2"):
        X, y = extracted(model, table, skip_bad=True, batch_size=3, out=tmp_path / "a.h5" if stored else None)
    assert_allclose(X.logits, expected[[0, 3]], atol=1e-5)
    assert (y.tolist(), X.row_ids.tolist()) == ([2, 1], ["0", "3"])


def test_skipped_files_are_listed_by_path_also_with_an_id_column(photos, tmp_path):
    (tmp_path / "a.csv").write_text(f"id,path,label\n7,{photos[1][0]},0\n8,gone.png,1\n")
    with pytest.warns(CalibrationWarning, match=r"gone.png \(id 8\)"):
        extracted(photos[0], tmp_path / "a.csv", skip_bad=True)


def test_the_split_that_is_suggested_is_not_the_training_one(photos, tmp_path):
    for split in ("test", "train"):
        (tmp_path / split).mkdir()
        Image.fromarray(PIXELS[0]).save(tmp_path / split / "a.png")
    with pytest.raises(ValueError, match=r"such as \S+test,"):
        extracted(photos[0], tmp_path)


def encoded(kind, **options):
    file = io.BytesIO()
    Image.fromarray(PIXELS[0]).save(file, kind, **options)
    return file


def turning_exif():
    exif = Image.Exif()
    exif[0x0112] = 6
    exif[0x010F] = "maker"
    return exif.tobytes()


@pytest.mark.parametrize(
    ("kind", "start"), [(b"iCCP", b"icc\0\0"), (b"zTXt", b"Comment\0\0"), (b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0")]
)
def test_a_png_with_megabytes_of_metadata_is_read(kind, start):
    chunk = io.BytesIO()
    PngImagePlugin.putchunk(chunk, kind, start + zlib.compress(b"a" * 2**21))
    data = encoded("PNG", exif=turning_exif()).getvalue()
    for offset in (33, len(data) - 12):  # Before the pixels, and after.
        with_chunk = data[:offset] + chunk.getvalue() + data[offset:]
        assert_array_equal(decode(with_chunk), np.rot90(PIXELS[0], -1))
    assert PngImagePlugin.MAX_TEXT_CHUNK == 2**20


@pytest.mark.parametrize("kind", ["JPEG", "WEBP", "PNG"])
@pytest.mark.parametrize(
    ("exif", "turns"),
    [
        (b"Exif\0\0no header", 0),
        (b"Exif\0\0MM\0*", 0),
        (turning_exif().replace(b"\x01\x0f\0\x02", b"\x01\x1b\0\x02"), -1),  # A text, where a fraction belongs.
    ],
    ids=["garbage", "cut short", "wrong type"],
)
def test_a_malformed_exif_block_does_not_stop_an_image(kind, exif, turns):
    plain = np.array(Image.open(encoded(kind)))
    assert_array_equal(decode(encoded(kind, exif=exif, dpi=(72, 72)).getvalue()), np.rot90(plain, turns))
