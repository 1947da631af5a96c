"""DataFrames, Datasets and Parquet files."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from extract import extract_activations
from skprobe.messages import CalibrationWarning
from tests import hugging_face as hf

datasets = pytest.importorskip("datasets")
pandas = pytest.importorskip("pandas")

pytestmark = pytest.mark.filterwarnings("ignore:THE NETWORK IS NEAR CHANCE")

TEXTS = hf.texts(4)
NAMES = ["negative", "positive", "positive", "negative"]
COLUMNS = [1, 0, 0, 1]


def extracted(data, **options):
    return extract_activations(hf.bert(), data, tokenizer=hf.tokenizer(), progress=False, **options)


def dataset(names=("negative", "positive"), labels=(0, 1, 1, 0)):
    """Return a Dataset whose ClassLabel has the classes in the reverse of the model's order."""
    features = datasets.Features({"text": datasets.Value("string"), "label": datasets.ClassLabel(names=list(names))})
    return datasets.Dataset.from_dict({"text": TEXTS, "label": list(labels)}, features)


def tokenised():
    tokens = dataset().map(lambda row: hf.tokenizer()(row["text"], padding="max_length", max_length=16))
    return tokens.remove_columns("text").with_format("torch")


def parquet(table, folder):
    table.to_parquet(folder / "rows.parquet")
    return folder / "rows.parquet"


def frame():
    return pandas.DataFrame({"Review": TEXTS, "label": NAMES}, index=[7, 3, 5, 1])


FORMS = {
    "DataFrame": lambda _: frame(),
    "DataFrame of categories": lambda _: frame().astype({"label": "category"}),
    "DataFrame of numbers": lambda _: frame().assign(label=COLUMNS),
    "DataFrame and labels": lambda _: (frame()[["Review"]], frame()["label"]),
    "Series": lambda _: (frame()["Review"], frame()["label"]),
    "Parquet of pandas": lambda folder: parquet(frame(), folder),
    "Dataset": lambda _: dataset(),
    "Dataset with an unusual column": lambda _: dataset().rename_column("text", "utterance"),
    "columns of a Dataset": lambda _: (dataset()["text"], dataset()["label"]),
    "Parquet of a Dataset": lambda folder: parquet(dataset(), folder),
    "tokenised Dataset": lambda _: tokenised(),
    "DataLoader": lambda _: torch.utils.data.DataLoader(tokenised(), 3),
    "streamed Dataset": lambda _: tokenised().to_iterable_dataset().with_format("torch"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_rows_and_matches_labels_by_name(form, tmp_path):
    X, y = extracted(FORMS[form](tmp_path), blocks=None)
    assert y.tolist() == COLUMNS
    assert_allclose(X.logits, hf.own_logits(hf.bert(), TEXTS), atol=1e-5)


def test_a_shuffled_dataset_gives_its_own_order():
    X, y = extracted(dataset().select([2, 0]))
    assert y.tolist() == [0, 1]
    assert_allclose(X.logits, hf.own_logits(hf.bert(), [TEXTS[2], TEXTS[0]]), atol=1e-5)


def test_names_that_are_all_foreign_go_by_order_with_a_warning():
    with pytest.warns(CalibrationWarning, match="'pos', 'neg'.*same order"):
        assert extracted(dataset(["pos", "neg"]))[1].tolist() == [0, 1, 1, 0]


def test_images_in_a_dataset_a_parquet_file_or_a_list(tmp_path):
    model, processor = hf.vit()
    images = hf.pictures(4)
    table = datasets.Dataset.from_dict({"image": images, "label": NAMES})
    expected = model(**processor(images, return_tensors="pt")).logits.detach()
    for data in (table, parquet(table, tmp_path), (table["image"], table["label"]), (images, NAMES)):
        X, y = extract_activations((model, processor), data, progress=False)
        assert y.tolist() == COLUMNS
        assert_allclose(X.logits, expected, atol=1e-5)


def test_a_frame_of_numbers_is_still_an_array():
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.ReLU(), torch.nn.Linear(4, 2))
    X, _ = extract_activations(model, pandas.DataFrame(np.eye(3)), progress=False)
    assert_allclose(X.logits, model(torch.eye(3)).detach(), atol=1e-6)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: dataset(["negative", "neutral"]), "match none.*'neutral'"),
        (lambda: dataset(labels=[0, -1, 1, 0]), "Drop those rows"),
        (lambda: datasets.DatasetDict(train=dataset(), test=dataset()), "splits 'train', 'test'"),
        (lambda: frame().assign(label=[0, None, 1, 1]), "The DataFrame: the label column 'label' is empty on row 1"),
        (lambda: frame().assign(text=TEXTS), "several columns.*text_column="),
    ],
)
def test_what_is_unclear_is_refused(make, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        extracted(make())


def test_a_damaged_parquet_file_is_named(tmp_path):
    (tmp_path / "rows.parquet").write_text("text,label\n")
    with pytest.raises(ValueError, match="rows.parquet cannot be read as Parquet"):
        extracted(tmp_path / "rows.parquet")
