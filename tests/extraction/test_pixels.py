"""Images and masks in every form give the right pixels, or an error that names the input."""

import io
import json
import random
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from PIL import ExifTags, Image, ImageOps
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset
from typer.testing import CliRunner

from extract import extract_activations
from extract.cli import app
from extract.options import Options
from extract.sources.pixels.folders import matched
from skprobe import load_cache
from skprobe.images.geometry import GeometryFinder
from skprobe.images.masks import MaskError, read_mask
from skprobe.images.preprocessor import ImagePreprocessor
from skprobe.images.steps import center_crop, channels_first, divide, resize
from skprobe.images.transforms import StepsTransform
from skprobe.network.loading.from_transformers import load_image_processor
from skprobe.reading import reading_lines
from tests.masks import Brightest, extracted, scene, scenes, segformer, with_palette, write_scenes

NEAREST = Image.Resampling.NEAREST
COIN = random.Random(0)
AT_CHANCE = pytest.mark.filterwarnings("ignore:THE NETWORK IS NEAR CHANCE", "ignore:The data has only")


def as_tensor(image):
    return torch.from_numpy(np.asarray(image, np.float32) / 255).permute(2, 0, 1)


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def input_numbers(X):
    return np.unique(X.row_ids, return_inverse=True)[1]


def at_rows(masks, X):
    return np.array([masks[number][tuple(place)] for number, place in zip(input_numbers(X), X.positions, strict=True)])


def assert_same_rows(found, expected):
    assert_array_equal(found[0].positions, expected[0].positions)
    assert_array_equal(input_numbers(found[0]), input_numbers(expected[0]))
    assert_allclose(found[0].to_numpy(), expected[0].to_numpy(), atol=1e-6)
    assert_array_equal(found[1], expected[1])


@pytest.fixture(scope="module")
def reference():
    return extracted(scenes(4))


def test_rows_are_the_pixels_at_their_positions(reference):
    X, y = reference
    images, masks = scenes(4)
    assert_array_equal(X.row_ids, np.arange(4).repeat(50))
    assert_array_equal(X.groups, X.row_ids)
    assert len(np.unique(np.column_stack([X.row_ids, X.positions]), axis=0)) == 200
    assert_array_equal(y, at_rows(masks, X))
    assert_allclose(X.logits, at_rows([np.asarray(image) for image in images], X) / 255, atol=1e-6)


def forms_in_memory():
    images, masks = scenes(4)
    tensors = torch.stack([as_tensor(image) for image in images])
    dataset = TensorDataset(tensors, torch.tensor(np.stack(masks))[:, None].float())
    return {
        "arrays": (tensors.numpy(), np.stack(masks)),
        "lists": [list(tensors), [mask.tolist() for mask in masks]],
        "palettes": (images, [with_palette(mask) for mask in masks]),
        "dataset": dataset,
        "shuffled loader": DataLoader(dataset, 3, shuffle=True),
        "own collate": DataLoader(dataset, 3, collate_fn=lambda items: tuple(zip(*items, strict=True))),
        "items with a name": [(image, mask, "name") for image, mask in zip(images, masks, strict=True)],
        "dicts": [{"image": image, "mask": mask, "label": 1} for image, mask in zip(images, masks, strict=True)],
    }


@pytest.mark.parametrize("form", forms_in_memory())
def test_every_form_in_memory_gives_the_same_rows(form, reference):
    assert_same_rows(extracted(forms_in_memory()[form]), reference)


def test_every_form_on_disk_gives_the_same_rows(tmp_path, reference):
    images, masks = scenes(4)
    write_scenes(tmp_path / "both", images, masks, "masks/{}_mask.png")
    folders = (tmp_path / "both/images", tmp_path / "both/masks")
    lines = [f"both/images/{number:04}.bmp,both/masks/{number:04}_mask.png,{number // 2},7" for number in range(4)]
    (tmp_path / "pairs.csv").write_text("\n".join(["image,mask,group,id", *lines]))
    np.savez(tmp_path / "pairs.npz", X=np.stack([as_tensor(image) for image in images]), y=np.stack(masks))
    paths = tuple(sorted(folder.iterdir()) for folder in folders)
    for data in (folders, paths, tmp_path / "both", tmp_path / "pairs.npz", tmp_path / "pairs.csv"):
        X, y = extracted(data)
        assert_same_rows((X, y), reference)
    assert_array_equal(X.groups, np.repeat(["0", "1"], 100))
    X, y = extracted(folders[0], masks=folders[1], task="auto", batch_size=1, workers=2)
    assert_same_rows((X, y), reference)
    assert X.row_ids[0] == "0000.bmp"

    X, y = extracted(folders[0])
    assert y is None
    assert_array_equal(X.positions, reference[0].positions)


@pytest.mark.slow
def test_a_dataset_of_hugging_face(reference):
    datasets = pytest.importorskip("datasets")
    images, masks = scenes(4)
    columns = {"pixel_values": images, "label": [with_palette(mask) for mask in masks], "group": list("aabb")}
    dataset = datasets.Dataset.from_dict(columns)
    for data in (dataset, dataset.with_transform(lambda rows: rows)):
        X, y = extracted(data)
        assert_same_rows((X, y), reference)
        assert_array_equal(X.groups, np.repeat(["a", "b"], 100))


def test_the_sample_is_uniform_over_labelled_pixels_and_follows_the_seed():
    image, mask = scene(0)
    mask[:, :8] = 255
    X, y = extracted(([image] * 60, [mask] * 60), positions=200, ignore_label="255")
    counts = np.zeros(mask.shape)
    np.add.at(counts, tuple(X.positions.T), 1)
    assert counts[:, :8].sum() == 0
    share = 200 / 576  # Each labelled pixel is drawn a binomial number of times.
    assert counts[:, 8:].var() == pytest.approx(60 * share * (1 - share), rel=0.2)
    assert_allclose(np.bincount(y) / len(y), np.bincount(mask[:, 8:].ravel()) / 576, atol=0.015)

    other, _ = extracted(([image], [mask]), positions=200, like=X, seed=1)
    assert other.positions[:, 1].min() == 8
    assert not np.array_equal(other.positions, X.positions[:200])
    assert "255 is ignored, as like= says" in "\n".join(reading_lines(other.schema))
    assert len(extracted(([image], [mask]), positions=5000, ignore_label=255)[0]) == 576


def test_images_of_several_sizes_give_the_same_rows_in_any_batches():
    images, masks = zip(*(scene(seed, [(24, 32), (16, 12), (9, 20)][seed % 3]) for seed in range(7)), strict=True)
    X, y = extracted((images, masks))
    assert_array_equal(y, at_rows(masks, X))
    assert_array_equal(X.logits.argmax(1), y)
    assert_same_rows(extracted((images, masks), batch_size=2), (X, y))


def test_masks_are_resized_and_cropped_as_torchvision_does():
    transforms = pytest.importorskip("torchvision.transforms")
    images, masks = zip(*(scene(seed, size, 7) for seed, size in enumerate([(45, 71), (90, 31)])), strict=True)
    X, y = extracted((images, masks), resize=21, image_size=18, mean=0, std=1, positions=324)
    move = transforms.Compose([transforms.Resize(21, NEAREST), transforms.CenterCrop(18)])
    assert_array_equal(y, np.concatenate([np.asarray(move(Image.fromarray(mask))).ravel() for mask in masks]))
    assert np.mean(X.logits.argmax(1) == y) > 0.9


def standardised(image):
    pixels = as_tensor(image.resize((20, 30)))
    return (pixels - pixels.mean()) / pixels.std()


# Each has a transform, and what it does to a mask, in which 9 marks padding.
OPAQUE = {
    "resize": (lambda image: as_tensor(image.resize((50, 17))).flip(0), lambda mask: mask.resize((50, 17), NEAREST)),
    "standardise": (standardised, lambda mask: mask.resize((20, 30), NEAREST)),
    "crop": (lambda image: as_tensor(image)[:, 1:-3, 5:], lambda mask: mask.crop((5, 1, 60, 42))),
    "pad": (
        lambda image: functional.pad(as_tensor(image), (0, 4, 0, 3)),
        lambda mask: ImageOps.expand(mask, (0, 0, 4, 3), 9),
    ),
    "letterbox": (
        lambda image: as_tensor(ImageOps.pad(image, (32, 32), color="grey")),
        lambda mask: ImageOps.pad(mask, (32, 32), NEAREST, color=9),
    ),
    "steps": (
        StepsTransform([resize([21, 21], "bicubic", "resize_to_fit"), center_crop(21), divide(255), channels_first()]),
        lambda mask: ImageOps.expand(mask.resize((21, 16), NEAREST), (0, 2, 0, 3), 9),
    ),
}


@pytest.mark.parametrize("name", OPAQUE)
def test_a_mask_follows_a_transform_that_is_measured(name):
    transform, move = OPAQUE[name]
    _, mask = scene(0, (45, 60), cell=1)
    geometry = GeometryFinder(ImagePreprocessor(transform, {}))(mask.shape)
    assert_array_equal(np.where(geometry.is_image, geometry.applied(mask), 9), move(Image.fromarray(mask)))


def test_padding_gives_no_rows():
    X, y = extracted(scenes(2), transform=OPAQUE["pad"][0], positions=5000)
    assert len(X) == 2 * 24 * 32
    assert_array_equal(X.logits.argmax(1), y)


@pytest.mark.parametrize(
    ("move", "cause"),
    [
        (ImageOps.mirror, "does more to the pixels"),
        (lambda image: image.rotate(8), "does more to the pixels"),
        (lambda image: image.crop(image.getbbox()).resize((32, 24)), "does more to the pixels"),
        (lambda image: ImageOps.flip(image) if COIN.random() < 0.5 else image, "is random"),
    ],
)
def test_a_transform_that_a_mask_cannot_follow_is_refused(move, cause):
    with pytest.raises(ValueError, match=cause):
        extracted(scenes(2), transform=lambda image: as_tensor(move(image)))


def stored_turned(image, orientation):
    """Return a PNG that is stored turned, with the EXIF orientation that shows it upright again."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return encoded(image.rotate({3: 180, 6: 90}[orientation], expand=True), exif=exif)


def test_a_mask_is_turned_with_its_image():
    image, mask = scene(0)
    images = [stored_turned(image, orientation) for orientation in (6, 6, 3)]
    X, y = extracted((images, [mask, np.rot90(mask), stored_turned(Image.fromarray(mask), 3)]))
    assert_array_equal(y, at_rows([mask] * 3, X))
    assert_array_equal(X.logits.argmax(1), y)
    with pytest.raises(ValueError, match=r"image at index 2 has no EXIF orientation.*same tag"):
        extracted((images, [mask] * 3))


MASK = scene(0)[1]


def with_grey_palette():
    image = Image.fromarray(MASK)
    image.putpalette([0, 0, 0, 3, 3, 3, 7, 7, 7])
    return encoded(image)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (encoded(with_palette(MASK), transparency=0), MASK),
        (encoded(Image.fromarray(MASK.astype(np.uint16) * 300)), MASK.astype(int) * 300),
        (encoded(Image.fromarray(MASK > 0)), MASK > 0),
        (encoded(Image.fromarray(MASK).convert("RGBA")), MASK),
        (encoded(Image.fromarray(MASK.astype(np.float32)), "TIFF"), MASK),
        (torch.tensor(MASK)[..., None].half(), MASK),
    ],
    ids=["palette", "16 bits", "1 bit", "grey as RGBA", "floats", "tensor"],
)
def test_masks_are_read_as_their_numbers(given, expected):
    assert_array_equal(read_mask(given, MASK.shape), expected)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (with_palette(MASK).convert("RGB"), "is in colour"),
        (encoded(Image.fromarray(MASK), "JPEG"), "lossy.*as PNG"),
        (Image.open(io.BytesIO(encoded(Image.fromarray(MASK), "JPEG"))).convert("RGB"), "lossy"),
        (np.eye(3)[MASK], r"one-hot.*argmax\(-1\)"),
        (torch.tensor(np.eye(3)[MASK]).permute(2, 0, 1).softmax(0), r"soft.*argmax\(0\)"),
        (torch.tensor(MASK)[None] / 255, "divided by 255.*PILToTensor"),
        (MASK * 0.37, "not whole numbers"),
        (np.where(MASK, MASK, np.nan), "NaN"),
        (MASK.T, "is 32 x 24 pixels, and the image is 24 x 32"),
        (1, r"has the shape \(\)"),
        (with_grey_palette(), "grey levels 0, 3, 7"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_masks_that_could_be_misread_are_refused(given, cause):
    with pytest.raises(MaskError, match=cause):
        read_mask(given, MASK.shape)


def test_one_pixel_past_the_classes_is_refused_with_its_file(tmp_path):
    images, masks = scenes(12)
    masks[2][0, 0] = 3
    write_scenes(tmp_path, images, masks)
    with pytest.raises(ValueError, match=r"0002\.png, of the image .*0002\.bmp, has labels .* 3 classes: 3\..*ignore"):
        extracted(tmp_path, positions=1, skip_bad=True)


def test_masks_of_0_and_255_are_read_only_as_the_user_says():
    images, masks = scenes(2, n_classes=2)
    data = (images, [255 * mask for mask in masks])
    with pytest.raises(ValueError, match=r"classes=\[0, 255\].*ignore_label=255"):
        extracted(data, Brightest(2))
    X, y = extracted(data, Brightest(2), classes=[0, 255])
    assert_array_equal(y, at_rows(masks, X))


@pytest.mark.parametrize(("numbers", "kept"), [([0, 128, 255], None), ([2, 0, 1], ["road", "car"])])
def test_numbered_classes_keep_the_models_names_and_like_repeats_them(numbers, kept):
    model = Brightest()
    model.class_names = ["road", "car", "sky"]
    images, masks = scenes(2, n_classes=2 if kept else 3)
    data = (images, [np.array(numbers)[mask] for mask in masks])
    X, y = extracted(data, model, classes=numbers, keep_classes=kept)
    assert X.class_names == (kept or model.class_names)
    assert_array_equal(y, at_rows(masks, X))
    again = extracted(data, model, like=X, positions=None)
    assert_same_rows(again, (X, y))
    assert again[0].class_names == X.class_names
    assert len(extracted(data, model, like=X, positions=30)[0]) == 60
    with pytest.raises(ValueError, match="classes: 3. The classes are 'road', 'car', 'sky', with the numbers"):
        extracted((images, [np.full_like(mask, 3) for mask in masks]), model, like=X)


def test_images_on_another_scale_get_advice_that_works():
    images, masks = scenes(2)
    with pytest.warns(UserWarning, match="give them as files or PIL images"):
        extracted((255 * torch.stack([as_tensor(image) for image in images]), masks))


@pytest.mark.parametrize(("offset", "dtype"), [(0, np.float16), (20, np.float32)])
def test_a_block_with_a_large_mean_is_not_rounded(offset, dtype, tmp_path):
    model = Brightest()
    model.hidden.bias = torch.nn.Parameter(torch.full((3,), float(offset)))
    exact, _ = extracted(scenes(2), model)
    for out in (None, tmp_path / "cache.h5"):
        X, _ = extracted(scenes(2), model, out=out, dtype="float16")
        assert X.stored("hidden", slice(None)).dtype == dtype
        assert_allclose(X.block("hidden"), exact.block("hidden"), atol=5e-4)


def test_a_dataset_that_spoils_its_masks_is_noticed(tmp_path):
    torchvision = pytest.importorskip("torchvision")
    transforms = torchvision.transforms

    class Scenes(torchvision.datasets.VisionDataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            image, mask = scene(index)
            return self.transforms(image, Image.fromarray(mask * 3))

    def dataset(*mask_steps, image_steps=()):
        for_images = transforms.Compose([transforms.Resize((12, 14)), *image_steps, transforms.ToTensor()])
        return Scenes(tmp_path, transform=for_images, target_transform=transforms.Compose(mask_steps))

    nearest = transforms.Resize((12, 14), NEAREST)
    with pytest.raises(ValueError, match="blends neighbouring classes"):
        extracted(dataset(transforms.Resize((12, 14)), np.array))
    with pytest.raises(ValueError, match="ToTensor divides"):
        extracted(dataset(nearest, transforms.ToTensor(), torch.Tensor.long))
    with pytest.raises(ValueError, match="at index 0 is 24 x 32 pixels, and the image is 12 x 14"):
        extracted(dataset(np.array))
    torch.manual_seed(0)
    with pytest.warns(UserWarning, match="another image each time"):
        extracted(dataset(nearest, image_steps=[transforms.ColorJitter(0.1)]), classes=[0, 3, 6])


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{}.jpg", "{}.png"),
        ("{}.jpg", "{}_mask.npy"),
        ("city/{}_leftImg8bit.png", "city/{}_gtFine_labelIds.png"),
        ("img_{}.tif", "mask_{}.tif"),
    ],
)
def test_files_are_matched_by_name(image, mask):
    keys = ["a_1", "a_10", "b_1"]
    pairs = {image.format(key): mask.format(key) for key in keys}
    assert matched(list(pairs), list(pairs.values())[::-1], Options()) == pairs


def test_files_without_a_partner_are_named(tmp_path):
    images = ["1.jpg", "2.jpg", "3.jpg"]
    masks = ["1_mask.png", "2_mask.png", "notes.png"]
    with pytest.raises(ValueError, match=r"have no mask: '3\.jpg'.*have no image: 'notes\.png'"):
        matched(images, masks, Options())
    with pytest.warns(UserWarning, match="are left out"):
        assert list(matched(images, masks, Options(skip_bad=True))) == images[:2]
    with pytest.raises(ValueError, match="2 of 2 images have no mask"):
        matched(["train_1.jpg", "train_2.jpg"], ["val_1.png", "val_2.png"], Options(skip_bad=True))
    write_scenes(tmp_path, *scenes(2), "truth/{}.png")
    with pytest.raises(ValueError, match=r"which are masks.*masks="):
        extracted(tmp_path)


def test_a_run_that_a_damaged_mask_stopped_resumes(tmp_path, capsys):
    write_scenes(tmp_path / "data", *scenes(20))
    (tmp_path / "data/masks/0017.png").write_bytes(b"damaged")
    options = {"batch_size": 4, "progress": True}
    with pytest.raises(ValueError, match=r"0017\.png, of .* cannot be read.*skip_bad"):
        extracted(tmp_path / "data", out=tmp_path / "cache.h5", **options)
    with pytest.warns(UserWarning, match=r"left out .*0017\.bmp"):
        resumed = extracted(tmp_path / "data", out=tmp_path / "cache.h5", skip_bad=True, **options)
    assert "Resuming after 600 rows" in capsys.readouterr().err
    with pytest.warns(UserWarning, match="left out"):
        assert_same_rows(resumed, extracted(tmp_path / "data", skip_bad=True))
    assert len(resumed[0]) == 19 * 50


def test_a_cache_is_not_reused_for_other_masks_or_another_sample(tmp_path):
    images, masks = scenes(3)
    extracted((images, masks), out=tmp_path / "cache.h5", batch_size=1)
    for data, options in [((images, [*masks[:2], masks[0]]), {}), ((images, masks), {"seed": 1})]:
        with pytest.raises(FileExistsError):
            extracted(data, out=tmp_path / "cache.h5", batch_size=1, **options)


def test_a_class_is_present_even_if_no_sample_holds_it():
    images, masks = scenes(2, n_classes=2)
    masks[1][11, 13] = 2
    X, y = extracted((images, masks), positions=20, keep_classes="present")
    assert set(y) == {0, 1}
    assert X.logits.shape[1] == 3


def mostly_background(seed):
    _, mask = scene(seed, cell=2)
    mask[5:] = 0
    return Image.fromarray((40 + 180 * np.eye(3)[mask]).astype(np.uint8)), mask


def test_masks_that_misfit_are_noticed_though_most_pixels_are_right():
    images, masks = map(list, zip(*map(mostly_background, range(4)), strict=True))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        extracted((images, masks), positions=700)
    swapped = [np.array([0, 2, 1])[mask] for mask in masks]
    swapped[0][masks[0] == 1] = np.r_[1, swapped[0][masks[0] == 1][1:]]  # The network is right once, by luck.
    swapped[0][masks[0] == 2] = np.r_[2, swapped[0][masks[0] == 2][1:]]
    with pytest.warns(UserWarning, match="ANOTHER ORDER.* labelled 1 for 2"):
        extracted((images, swapped), positions=768)
    with pytest.warns(UserWarning, match="NEAR CHANCE: as a mean over the classes"):
        extracted((images, [mask[::-1] for mask in masks]), positions=700)


def test_masks_without_the_task_are_pointed_to_it():
    with pytest.raises(ValueError, match="task='pixels'"):
        extract_activations(Brightest(), (torch.rand(2, 3, 4, 4), torch.zeros(2, 4, 4)))


class Transformer(torch.nn.Module):
    """Its head reads the patches of its only block. With `size`, it first resizes each image."""

    def __init__(self, n_registers, size):
        super().__init__()
        torch.manual_seed(0)
        self.size = size
        self.registers = torch.nn.Parameter(torch.randn(1, n_registers, 6))
        self.patches = torch.nn.Conv2d(3, 6, 8, 8)
        self.block = torch.nn.Linear(6, 6)
        self.head = torch.nn.Linear(6, 3)

    def forward(self, x):
        patches = self.patches(x if self.size is None else functional.interpolate(x, self.size))
        tokens = torch.cat([self.registers.expand(len(x), -1, -1), patches.flatten(2).mT], dim=1)
        return self.head(self.block(tokens)[:, self.registers.shape[1] :]).mT.unflatten(2, patches.shape[2:])


@pytest.mark.parametrize(("n_registers", "size"), [(5, None), (1, (64, 32)), (1, (40, 40))])
def test_patches_are_put_back_in_the_grid_that_they_were_cut_from(n_registers, size):
    model = Transformer(n_registers, size)
    X, _ = extracted(torch.rand(2, 3, 32, 64), model, blocks=["block"])
    assert_allclose(model.head(torch.tensor(X.to_numpy()[:, :6])).detach(), X.logits, atol=1e-5)


@pytest.mark.parametrize(("stored", "expected"), [({}, True), ({"do_reduce_labels": False}, False)])
def test_the_older_name_of_reducing_labels_counts_unless_the_newer_is_there(tmp_path, stored, expected):
    pytest.importorskip("transformers")
    config = {"image_processor_type": "SegformerImageProcessor", "reduce_labels": True, **stored}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(config))
    assert load_image_processor(str(tmp_path), Brightest()).reduces_labels is expected


def test_options_of_other_tasks_are_refused():
    with pytest.raises(ValueError, match="augment= cannot be used"):
        extracted(scenes(2), augment="mirror")
    with pytest.raises(ValueError, match="positions= is for task='pixels'"):
        extracted(scenes(2), task="classes")


@AT_CHANCE
@pytest.mark.slow
def test_a_model_of_transformers_reads_masks_as_its_processor_does(tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    monkeypatch.chdir(tmp_path)
    model = segformer()
    processor = transformers.SegformerImageProcessor(size={"height": 48, "width": 96}, do_reduce_labels=True)
    model.save_pretrained("model")
    processor.save_pretrained("model")
    images, masks = scenes(3, n_classes=2)
    masks = [mask + 1 for mask in masks]
    masks[0][:10] = 0
    masks[1][:10] = 3
    write_scenes(Path("data"), images, masks)
    result = CliRunner().invoke(
        app, ["model", "data/images", "--masks", "data/masks", "--dtype", "float32", "-o", "cache.h5"]
    )
    assert result.exit_code == 0, result.output
    assert "0 is ignored and 1 is the first class" in result.stderr

    X, y = load_cache("cache.h5")
    batch = processor(images, [Image.fromarray(mask) for mask in masks], return_tensors="pt")
    with torch.no_grad():
        logits = functional.interpolate(model(batch["pixel_values"]).logits, (48, 96), mode="bilinear")
    assert X.class_names == ["road", "car", "sky"]
    assert_array_equal(y, at_rows(batch["labels"].numpy(), X))
    assert_allclose(X.logits, at_rows(logits.movedim(1, -1).numpy(), X), atol=1e-3)

    pipeline = transformers.pipeline("image-segmentation", model=model, image_processor=processor, device="cpu")
    prepared = [{name: values[number] for name, values in batch.items()} for number in range(3)]
    for given, data in ((pipeline, (images, masks)), ("model", prepared)):
        found = extract_activations(given, data, dtype="float32", progress=False)
        assert_array_equal(found[1], y)
        assert_allclose(found[0].logits, X.logits, atol=1e-3)


@AT_CHANCE
@pytest.mark.slow
def test_a_network_of_torchvision_by_name(tmp_path):
    models = pytest.importorskip("torchvision.models")
    torch.manual_seed(0)
    model = models.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None).eval()
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    image, mask = scene(0, (40, 40))
    with pytest.warns(UserWarning, match="does not record the size"):
        X, y = extracted(
            ([image], [mask]), "torchvision:lraspp_mobilenet_v3_large", task="auto", weights=tmp_path / "weights.pt"
        )
    transform = models.segmentation.LRASPP_MobileNet_V3_Large_Weights.DEFAULT.transforms()
    with torch.no_grad():
        logits = model(transform(image)[None])["out"].movedim(1, -1).numpy()
    assert X.class_names[1:3] == ["aeroplane", "bicycle"]
    assert_array_equal(y, mask[tuple(X.positions.T // 13)])
    assert_allclose(X.logits, at_rows(logits, X), atol=1e-4 * np.abs(logits).max())


@pytest.mark.gpu
def test_a_gpu_gives_the_same_rows(reference):
    X, y = extracted(scenes(4), device="cuda")
    assert_array_equal(y, reference[1])
    assert_allclose(X.to_numpy(), reference[0].to_numpy(), atol=1e-3)
