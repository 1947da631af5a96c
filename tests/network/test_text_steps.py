"""What is done to a text is said, and export warns if its metadata cannot repeat it."""

import json
import warnings

import pytest
import torch
from tokenizers import normalizers
from transformers import AutoTokenizer

from extract import extract_activations
from extract.example import read_example
from skprobe import TemperatureCalibrator
from skprobe.messages import CalibrationWarning
from skprobe.network.loading import load_model
from skprobe.provenance import Provenance
from skprobe.reading import reading_rows
from skprobe.schema import Schema
from skprobe.serving.metadata import export_metadata
from tests import hugging_face as hf


@pytest.mark.parametrize(
    ("entries", "words"),
    [
        ({"prefix": "query: "}, "given the prefix 'query: ' and tokenised, to at most 8 tokens"),
        ({"prefix": "query: ", "max_length": None}, "given the prefix 'query: ' and tokenised, with no limit"),
        ({"truncation_side": "left"}, "cut on the left"),
        ({"padding_side": "left"}, "padded on the left"),
        ({"own_tokens": "0f", "max_length": None}, "as the model object does it"),
        ({"prompt": "{text}:", "chat": True}, "the chat template"),
    ],
)
def test_each_step_is_said(entries, words):
    provenance = Provenance(preprocessing={"kind": "tokenizer", "max_length": 8} | entries)
    assert words in dict(reading_rows(Schema({}, 2, None, provenance)))["preprocessing"]


def test_export_warns_of_steps_that_the_metadata_lacks(tmp_path):
    hf.tokenizer().save_pretrained(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)

    def text(**entries):
        loaded = load_model(hf.bert(), tokenizer=tokenizer)
        provenance = Provenance(preprocessing=loaded.preprocessor.record | entries)
        return json.loads(export_metadata([0, 1], provenance, loaded)["preprocessing_text"])

    with warnings.catch_warnings(action="error", category=CalibrationWarning):
        assert "cannot be repeated" not in text(prefix="query: ")
    with pytest.warns(CalibrationWarning, match="does more than call its tokenizer"):
        assert "cannot be repeated" in text(own_tokens="0f")
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    with pytest.warns(CalibrationWarning, match="other tokens than the one saved"):
        assert "cannot be repeated" in text()


def test_tokenized_rows_are_described_as_they_are_used():
    model, texts = hf.bert(), hf.texts(4)
    items = [{"input_ids": torch.tensor([2, 3, 4]), "text": text, "stars": 5, "label": 0} for text in texts]
    with warnings.catch_warnings(record=True, action="always") as caught:
        earlier, _ = extract_activations(model, (texts, None), tokenizer=hf.tokenizer(), progress=False)
        calibrator = TemperatureCalibrator().fit(earlier, [0, 1, 0, 1])
        read_example(load_model(model, tokenizer=hf.tokenizer()), items, calibrator, False)
        X, _ = extract_activations(model, items, progress=False)
    assert not [each for each in caught if "has no effect" in str(each.message)]
    rows = dict(reading_rows(X.schema))
    assert rows["inputs"] == "item['input_ids']"
    assert rows["extra keywords"].startswith("item['text'], item['stars']: ")
