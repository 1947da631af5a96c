"""Each task refuses the options of the others by name, and a dry run describes its rows."""

import numpy as np
import pytest
import torch
from torch import nn

from extract import extract_activations
from extract.api import plan_job
from extract.options import Options
from extract.summary import describe_plan
from skprobe.reading import Reading
from tests.extraction.test_responses import PROMPT, TABLE, TOKENIZER, tiny
from tests.masks import Brightest, scenes
from tests.taggers import tagged_texts, tagger, word_piece

VALUES = {"ignore_label": 255, "positions": 5, "masks": "folder", "reference_column": "gold", "max_features": 8}
USED = {"tokens": ["ignore_label"], "pixels": ["ignore_label", "positions", "masks"], "responses": ["reference_column"]}
USED |= {"classes": ["max_features"], "multilabel": ["max_features"]}


@pytest.mark.parametrize("task", ["classes", "multilabel", "responses", "tokens", "pixels"])
@pytest.mark.parametrize("name", VALUES)
def test_a_task_takes_only_its_own_options(name, task):
    options = {"task": task, "prompt": PROMPT if task == "responses" else None, name: VALUES[name]}
    if name in USED.get(task, []):
        assert getattr(Options(**options), name) == VALUES[name]
    else:
        with pytest.raises(ValueError, match=f"{name}= is for task=.*, but the task is '{task}'"):
            Options(**options)


def test_the_task_that_a_model_names_refuses_them_too():
    with pytest.raises(ValueError, match="positions= is for task='pixels', but the task is 'tokens'"):
        extract_activations((tagger(), word_piece()), tagged_texts(4), positions=5)
    with pytest.raises(ValueError, match="max_features= is for .*, but the task is 'tokens'"):
        extract_activations((tagger(), word_piece()), tagged_texts(4), max_features=None)
    with pytest.raises(ValueError, match="ignore_label= is for task='tokens' or task='pixels'"):
        extract_activations(nn.Linear(2, 2), (torch.eye(2), [0, 1]), ignore_label=255)


def test_a_dry_run_counts_pixels_and_words():
    assert "At most 30 pixels from 3 images" in describe_plan(
        plan_job(Brightest(), scenes(3), Options(positions=10), None)
    )
    words, tags = tagged_texts(5)
    text = describe_plan(plan_job((tagger(), word_piece()), (words, tags), Options(), None))
    assert f"{sum(map(len, words))} words from 5 texts" in text
    assert "tokens x 8" in text


def test_a_dry_run_counts_responses_and_rows_of_many_labels():
    job = plan_job(tiny("llama"), TABLE, Options(prompt=PROMPT, response_column="response", tokenizer=TOKENIZER), None)
    assert "\n6 responses of " in describe_plan(job)
    assert Reading.from_provenance(job.schema.provenance).class_order == "TASK"
    model = nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 3))
    job = plan_job(model, (torch.eye(4), np.eye(4, 3, dtype=int)), Options(task="multilabel"), None)
    assert "\n4 rows of " in describe_plan(job)
