import io
import os
import signal
import struct
import subprocess
import sys
import time
import wave
import zlib

import numpy as np
import pytest
import torch
from filelock import FileLock
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageFile
from torch import nn

from extract.api import execute
from extract.job import Job
from extract.options import Options
from extract.sources import open_source
from skprobe.images.decoding import decode
from skprobe.images.preprocessor import ImagePreprocessor
from skprobe.messages import CalibrationWarning
from skprobe.network.loading import LoadedModel

COLOURS = ["red", "lime", "blue"]


def mean_colour(image):
    return torch.tensor(np.asarray(image).mean(axis=(0, 1)) / 255, dtype=torch.float32)


def colour_model():
    module = nn.Sequential(nn.Linear(3, 3), nn.ReLU(), nn.Linear(3, 3))
    for layer in module[::2]:
        nn.init.eye_(layer.weight)
        nn.init.zeros_(layer.bias)
    return LoadedModel(module, class_names=COLOURS, preprocessor=ImagePreprocessor(mean_colour, {"kind": "mean"}))


def extracted(data, out=None, **options):
    return execute(Job(colour_model(), data, Options(progress=False, device="cpu", batch_size=2, **options)), out)


def source_of(data, **options):
    return open_source(data, colour_model(), Options(**options))


@pytest.fixture
def photos(tmp_path):
    for name in ("Red/a.png", "Red/deep/b.JPG", "Red/é.png", "blue/a.png", "blue/b.bmp", "blue/c.png"):
        path = tmp_path / "photos" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (6, 4), name.split("/")[0]).save(path)
    return tmp_path / "photos"


def test_class_folders_with_clutter(photos):
    for name in (".DS_Store", "Red/._a.png", ".cache/a.png", "__MACOSX/Red/a.png", "blue/Thumbs.db", "blue/notes.txt"):
        (photos / name).parent.mkdir(parents=True, exist_ok=True)
        (photos / name).write_text("no image")
    with pytest.warns(CalibrationWarning, match=r"passed over: 'blue/notes.txt'\.$"):
        X, y = extracted(photos)
    assert y.tolist() == X.logits.argmax(axis=1).tolist() == [0, 0, 0, 2, 2, 2]
    assert X.row_ids.tolist()[:3] == ["Red/a.png", "Red/deep/b.JPG", "Red/é.png"]
    assert X.schema.provenance.preprocessing == {"kind": "mean"}


def test_flat_mixed_and_split_folders(photos):
    assert extracted(photos / "blue")[1] is None
    with pytest.raises(ValueError, match="in no class: 'a.png'.*no_labels=True"):
        extracted(photos / "Red")
    assert len(extracted(photos / "Red", no_labels=True)[0]) == 3
    (photos / "Red").rename(photos / "train")
    (photos / "blue").rename(photos / "val")
    with pytest.raises(ValueError, match="look like splits"):
        extracted(photos)


@pytest.mark.parametrize(
    ("image", "name", "colour"),
    [
        (Image.new("L", (4, 4), 90), "a.png", (90, 90, 90)),
        (Image.fromarray(np.full((4, 4), 90 * 257, np.uint16)), "a.png", (90, 90, 90)),
        (Image.fromarray(np.full((4, 4), 0.2, np.float32)), "a.tif", (51, 51, 51)),
        (Image.new("RGB", (4, 4), (10, 200, 30)).quantize(), "a.gif", (10, 200, 30)),
        (Image.new("RGBA", (4, 4), (255, 0, 0, 128)), "a.png", (255, 127, 127)),
        (Image.new("LA", (4, 4), (0, 0)), "a.png", (255, 255, 255)),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "a.jpg", (255, 0, 0)),
    ],
)
def test_every_mode_looks_as_in_a_viewer(image, name, colour, tmp_path):
    image.save(tmp_path / name)
    assert_allclose(np.asarray(decode(tmp_path / name))[1, 1], colour, atol=1)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_exif_rotation(name, tmp_path):
    upright, exif = np.arange(18, dtype=np.uint8).reshape(2, 3, 3), Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(upright)).save(tmp_path / name, exif=exif)
    assert_array_equal(decode(tmp_path / name), upright)


@pytest.mark.parametrize("workers", [0, 2])
def test_unreadable_files_are_named_or_skipped(workers, photos, tmp_path, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    whole = io.BytesIO()
    Image.effect_noise((64, 64), 50).save(whole, "JPEG")
    (photos / "blue/b.bmp").write_bytes(whole.getvalue()[:1000])
    (photos / "blue/c.png").write_text("<html>")
    with pytest.raises(ValueError, match=r"^The image \S+b.bmp cannot be read: .*truncated.*skip_bad=True[^\n]*$"):
        extracted(photos, workers=workers)
    batches = source_of(photos, skip_bad=True, workers=workers).batches(0, 6, 2)
    assert [(len(batch), list(batch.skipped)) for batch in batches] == [(2, []), (2, []), (2, [0, 1])]
    with pytest.warns(CalibrationWarning, match="blue/b.bmp"):
        X, y = extracted(photos, tmp_path / "out.h5", skip_bad=True, workers=workers)
    assert y.tolist() == X.logits.argmax(axis=1).tolist() == [0, 0, 0, 2]


@pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")
@pytest.mark.parametrize("broken", [[4], [0, 1], [8, 9]])
def test_a_cache_that_left_out_images_in_memory_is_finished_only_for_those_images(broken, tmp_path):
    def ten(last_colour="red", broken=broken):
        images = [Image.new("RGB", (6, 4), last_colour if row == 7 else "blue") for row in range(10)]
        return [{"bytes": b"broken", "path": None} if row in broken else image for row, image in enumerate(images)]

    path = tmp_path / "out.h5"
    first, _ = extracted(ten(), path, skip_bad=True)
    written = path.stat().st_mtime_ns
    again, _ = extracted(ten(), path, skip_bad=True)
    assert (len(first), len(again), path.stat().st_mtime_ns) == (10 - len(broken), 10 - len(broken), written)
    for others in (ten("lime"), ten(broken=[]), ten(broken=[*broken[1:], 3])):
        with pytest.raises(FileExistsError, match="another model, data or options"):
            extracted(others, path, skip_bad=True)


def test_the_limit_on_pixels(tmp_path):
    path = tmp_path / "a.png"
    Image.new("1", (1, 1)).save(path)
    for side, cause in ((30_000, "30,000 x 30,000 pixels are over the limit"), (15_000, "truncated")):
        content = bytearray(path.read_bytes())
        content[16:24] = struct.pack(">II", side, side)
        content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
        path.write_bytes(content)
        with pytest.raises(ValueError, match=cause):
            extracted(tmp_path)


def test_a_changed_file_changes_the_identity(photos):
    before = source_of(photos).identity
    assert source_of(photos).identity == before
    os.utime(photos / "blue/a.png", (1, 1))
    assert source_of(photos).identity != before


def test_a_table_of_paths(photos):
    table = photos / "list.csv"
    table.write_text("File;Class;Group\nblue\\a.png;BLUE;p1\nRed/a.png;0;p2\n")
    with pytest.warns(CalibrationWarning, match="'0' is read as 'red'"):
        X, y = extracted(table)
    assert y.tolist() == X.logits.argmax(axis=1).tolist() == [2, 0]
    assert (X.row_ids.tolist(), X.groups.tolist()) == (["blue/a.png", "Red/a.png"], ["p1", "p2"])
    (photos / "Red/a.png").unlink()
    with pytest.raises(FileNotFoundError, match="1 of 2 images.*'Red/a.png'"):
        extracted(table)


@pytest.mark.parametrize("form", ["list", "table", "dataset"])
def test_files_of_another_kind_are_not_called_damaged_images(form, tmp_path):
    paths = [str(tmp_path / f"{number}.wav") for number in range(3)]
    for path in paths:
        with wave.open(path, "wb") as sound:
            sound.setparams((1, 2, 8000, 0, "NONE", ""))
            sound.writeframes(bytes(100))
    (tmp_path / "rows.csv").write_text("\n".join(["path", *paths]))
    data = {"list": paths, "table": tmp_path / "rows.csv", "dataset": [(path, 0) for path in paths]}[form]
    with pytest.raises(ValueError, match=r"files that are not images: .*0\.wav.*docs/recipes\.md"):
        extracted(data)


def test_images_are_known_by_their_content_if_their_names_do_not_tell(tmp_path):
    (tmp_path / "0.dat").write_text("damaged")
    Image.new("RGB", (4, 4), "blue").save(tmp_path / "1.dat", "PNG")
    with pytest.warns(CalibrationWarning, match="left out.*0.dat"):
        X, _ = extracted([tmp_path / "0.dat", tmp_path / "1.dat"], skip_bad=True)
    assert_allclose(X.logits, [[0, 0, 1]])


@pytest.mark.parametrize(
    ("row", "cause"), [("0.5,red,1", r"seems to hold features.*docs/recipes\.md"), ("0.5,a.png,1", "no image column")]
)
def test_a_table_of_features_is_told_from_one_with_an_unusual_header(row, cause, tmp_path):
    (tmp_path / "rows.csv").write_text(f"width,thing,label\n{row}\n{row}\n")
    with pytest.raises(ValueError, match=cause):
        extracted(tmp_path / "rows.csv")


def test_a_factory_of_an_image_folder_is_matched_by_name(photos, tmp_path):
    pytest.importorskip("torchvision")
    code = f"from torchvision.datasets import ImageFolder\ndef rows():\n    return ImageFolder({str(photos)!r})\n"
    (tmp_path / "colour_data.py").write_text(code)
    X, y = extracted(f"{tmp_path / 'colour_data.py'}:rows", workers=1)
    assert y.tolist() == X.logits.argmax(axis=1).tolist() == [0, 0, 0, 2, 2, 2]
    assert X.schema.provenance.preprocessing == {"kind": "mean"}


BUSY = """
import os, signal, sys, time
from filelock import FileLock
from extract.sources.workers import IndexedSource

signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with Ctrl-C ignored.

class Busy(IndexedSource):
    n_rows = 1000
    _workers = 2

    def __init__(self, word, seconds):
        self.word = word
        self.seconds = seconds

    def _read(self, rows):
        os.write(1, self.word)
        time.sleep(self.seconds)

lock = FileLock(sys.argv[1])
lock.acquire()
try:
    list(Busy(b"quick\\n", 0.1).batches(0, None, 1))
except KeyboardInterrupt:
    list(Busy(b"stuck\\n", 60).batches(0, None, 1))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")
def test_workers_say_nothing_on_ctrl_c_and_end_when_their_parent_is_killed(tmp_path):
    def wait_for_two(word):
        for _ in range(2):
            assert word in iter(process.stdout.readline, b"")

    command = [sys.executable, "-W", "ignore", "-c", BUSY, tmp_path / "lock"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True) as process:
        wait_for_two(b"quick\n")
        time.sleep(0.3)
        os.killpg(process.pid, signal.SIGINT)
        wait_for_two(b"stuck\n")
        process.kill()
        assert process.communicate(timeout=20)[1] == b""  # The pipe closes with the last worker.
    with FileLock(tmp_path / "lock", timeout=1) as lock:
        assert lock.is_locked
