"""Measure what probes gain on a prompted language model, which is extracted by the command alone."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.reference import WORK
from skprobe import compare, load_cache
from tests.synthetic import SHARED, needs_shared

MODEL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
METHODS = ["temperature", "last layer", "probe"]
SENTIMENT = r"Review: {text}\nSentiment (positive or negative):"
ANSWER_TYPE = r"Question: {text}\nAnswer type (abbreviation, description, entity, person, location or number):"
CHOICE = r"Question: {question}\nA. {A}\nB. {B}\nC. {C}\nD. {D}\nAnswer:"
FOUR_OPTIONS = re.compile(r"question: (.*)\n\nAnswer1: (.*) Answer2: (.*) Answer3: (.*) Answer4: (.*)\n\nAnswer format")


def scores(task, tables, prompt, answers, report):
    """Return each method's test NLL. Caches are kept between runs, since the command leaves a finished one alone."""
    caches = [WORK / f"smollm2-{table.stem}.h5" for table in tables]
    WORK.mkdir(parents=True, exist_ok=True)
    for table, cache in zip(tables, caches, strict=True):
        flags = ["--prompt", prompt, "--answers", answers, "-o", cache]
        subprocess.run([sys.executable, "-m", "extract", MODEL, table, *flags], check=True)
    holdout, test = map(load_cache, caches)
    result = compare(*holdout, test=test, methods=METHODS)
    rows = result.scores["test"]
    figures = ", ".join(f"{name} {rows[name]['nll']:.4f} ({rows[name]['accuracy']:.3f})" for name in METHODS)
    notes = ", ".join(note["kind"] for note in result.notes) or "none"
    report(f"{task}, NLL (accuracy): {figures}; recommended: {result.recommended}; notes: {notes}")
    return {name: row["nll"] for name, row in rows.items()}


@needs_shared
@pytest.mark.parametrize(
    ("task", "prompt", "answers", "target"),
    [
        ("sst2_prompt", SENTIMENT, "negative,positive", 0.295),
        ("trec", ANSWER_TYPE, "abbreviation,description,entity,person,location,number", 0.355),
    ],
    ids=["sst2", "trec"],
)
def test_classification(task, prompt, answers, target, report):
    tables = [SHARED / "data" / f"{task}_{split}.csv" for split in ("holdout", "test")]
    assert scores(task, tables, prompt, answers, report)["probe"] <= target


def write_questions(source, n_rows, path):
    """Write a seeded sample of the questions that have four options, with one column for each option."""
    rows = []
    for entry in json.loads(source.read_text()):
        parts = FOUR_OPTIONS.search(entry["instruction"])
        if parts and "Answer5" not in entry["instruction"]:
            letter = "ABCD"[int(entry["answer"].removeprefix("answer")) - 1]
            rows.append(dict(zip(["question", *"ABCD", "label"], [*parts.groups(), letter], strict=True)))
    chosen = np.random.default_rng(0).permutation(len(rows))[:n_rows]
    path.write_text("".join(json.dumps(rows[row]) + "\n" for row in chosen))
    return path


@pytest.mark.skipif("SKPROBE_ARC" not in os.environ, reason="needs SKPROBE_ARC: LLM-Adapters' dataset/ARC-Easy")
def test_multiple_choice(tmp_path, report):
    folder = Path(os.environ["SKPROBE_ARC"])
    tables = [
        write_questions(folder / "train.json", 600, tmp_path / "arc_holdout.jsonl"),
        write_questions(folder / "test.json", 400, tmp_path / "arc_test.jsonl"),
    ]
    nll = scores("ARC-Easy", tables, CHOICE, "A,B,C,D", report)
    assert nll["probe"] <= 1.02 * nll["temperature"]  # No gain is promised, only no harm.
