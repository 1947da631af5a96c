"""Time extraction with DistilBERT on SST-2's dev set, against the tokenizer and the model alone.

The clock is CPU time, so a busy machine matters little.
"""

import csv
import time

import pytest
import torch
from sklearn.pipeline import make_pipeline

from benchmarks.reference import DISTILBERT
from benchmarks.timing import side_by_side
from extract import Extractor, extract_activations
from skprobe import ProbeScalingCalibrator
from tests.synthetic import SHARED, needs_shared

transformers = pytest.importorskip("transformers")
pytestmark = needs_shared

BATCH_SIZE = 64


@pytest.fixture(scope="module")
def reviews():
    with (SHARED / "data" / "sst2_dev.tsv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    return [row["text"] for row in rows], [int(row["label"]) for row in rows]


@pytest.fixture(scope="module")
def distilbert():
    name = DISTILBERT.removeprefix("hf:")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name).eval()
    return model, transformers.AutoTokenizer.from_pretrained(name)


def bare(model, tokenizer, texts, batch_size):
    with torch.no_grad():
        for start in range(0, len(texts), batch_size):
            model(**tokenizer(texts[start : start + batch_size], padding=True, truncation=True, return_tensors="pt"))


def test_extraction_against_a_pass_in_file_order(benchmark, distilbert, reviews, tmp_path, report):
    model, tokenizer = distilbert
    # There are no workers, because their time would not be counted.
    options = {"tokenizer": tokenizer, "batch_size": BATCH_SIZE, "device": "cpu", "workers": 0, "progress": False}
    jobs = {
        "bare": lambda: bare(model, tokenizer, reviews[0], BATCH_SIZE),
        "extraction": lambda: extract_activations(model, reviews, tmp_path / "dev.h5", force=True, **options),
    }
    bare(model, tokenizer, reviews[0][:4], BATCH_SIZE)  # This brings the weights into memory.
    seconds = side_by_side(benchmark, jobs, rounds=1, warm_up=False, clock=time.process_time)
    ratio = seconds["extraction"] / seconds["bare"]
    report(f"extraction {seconds['extraction']:.1f} s, bare {seconds['bare']:.1f} s: {ratio:.2f} times")
    assert ratio <= 0.6


def test_a_pipeline_on_one_text(benchmark, distilbert, reviews, report):
    model, tokenizer = distilbert
    texts, labels = reviews
    extractor = Extractor(model, tokenizer=tokenizer, device="cpu")
    pipeline = make_pipeline(extractor, ProbeScalingCalibrator()).fit(texts[:200], labels[:200])
    new = texts[-20:]
    jobs = {
        "bare": lambda: bare(model, tokenizer, new, 1),
        "pipeline": lambda: [pipeline.predict_proba([text]) for text in new],
    }
    seconds = side_by_side(benchmark, jobs, rounds=5, clock=time.process_time)
    ratio = seconds["pipeline"] / seconds["bare"]
    each = {name: 1000 * total / len(new) for name, total in seconds.items()}
    report(f"one text: Pipeline {each['pipeline']:.1f} ms, bare {each['bare']:.1f} ms: {ratio:.2f} times")
    assert ratio <= 1.3
