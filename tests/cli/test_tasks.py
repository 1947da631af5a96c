"""compare, fit and predict on responses, words and pixels."""

import csv
import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import skprobe
from extract import extract_activations
from extract.summary import describe_outcome
from tests.evaluation.task_rows import responses
from tests.language_models import language_model, tiny_tokenizer
from tests.positions import IGNORED, Labelled, Tagger, UNet, built, extracted, images_and_masks, texts_and_tags


def read_csv(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_predict_gives_each_response_with_its_probability_of_being_right(run):
    tokenizer = tiny_tokenizer()
    model = language_model(vocab_size=len(tokenizer), tie_word_embeddings=False)
    random = np.random.default_rng(0)
    questions = [" ".join(random.choice(["good", "bad", "film", "dull", "a", "not"], 6)) for _ in range(40)]
    table = pd.DataFrame({"question": questions, "response": "good", "correct": random.integers(2, size=40)})
    options = {"tokenizer": tokenizer, "prompt": "Q: {question}\nA:", "progress": False}
    X, y = extract_activations(
        model, table, "holdout.h5", response_column="response", label_column="correct", **options
    )
    new, _ = extract_activations(model, table[["question"]][:5], "new.h5", generate=3, **options)
    assert describe_outcome(X, y).endswith(f"blocks; {table.correct.mean():.1%} are right")

    run("fit holdout.h5 --keep-top -o c.h5", error="for responses it predicts none")
    run("fit holdout.h5 --task multilabel -o c.h5", error="is a prompt with a response, so --task multilabel")
    run("fit holdout.h5 --task responses --method platt -o c.h5")
    assert run("predict c.h5 new.h5 -o out.csv").stdout == "out.csv: 5 responses\n"
    run("predict c.h5 new.h5 -o out.npz")
    expected = skprobe.load("c.h5").predict_proba(new)[:, 1]
    rows = read_csv("out.csv")
    assert list(rows[0]) == ["id", "response", "probability", "p_wrong", "p_right"]
    assert [row["response"].removeprefix("'") for row in rows] == new.responses.tolist()
    np.testing.assert_allclose([float(row["probability"]) for row in rows], expected)
    with np.load("out.npz") as arrays:
        assert arrays["response"].tolist() == new.responses.tolist()
        np.testing.assert_allclose(arrays["probability"], expected)


@pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")  # The networks are not trained.
@pytest.mark.parametrize(
    ("network", "make_data", "columns", "words"),
    [
        (Tagger, texts_and_tags, ["position"], "words of 24 texts"),
        (UNet, images_and_masks, ["row", "column"], "pixels of 24 images"),
    ],
)
def test_predict_keeps_the_input_and_the_place_of_each_row(run, network, make_data, columns, words):
    model = built(network)
    inputs, labels = make_data(model, 24)
    X, y = extracted(model, Labelled(inputs, labels), out="rows.h5")
    places = np.argwhere(labels.numpy() != IGNORED)
    assert describe_outcome(X, y).startswith(f"{len(places):,} {words}")

    summary = json.loads(run("compare rows.h5 --methods platt --json").stdout)
    assert summary["tests"]["cross-validation"]["n_independent"] == 24
    run("fit rows.h5 --method temperature -o c.h5")
    run("predict c.h5 rows.h5 -o out.csv")
    rows = read_csv("out.csv")
    assert list(rows[0])[: len(columns) + 2] == ["id", *columns, "predicted"]
    expected = [(f"input{number}", *place) for number, *place in places.tolist()]
    assert [(row["id"], *(int(row[name]) for name in columns)) for row in rows] == expected


@pytest.fixture
def log_probabilities(tmp_path):
    """A table with two responses to each question, also in api.csv, and the same rows as Activations."""
    X, y = responses(400, shift=2)
    scores = np.log(expit(X.logits[:, 1]))
    table = pd.DataFrame({"question": [f"q{row // 2}" for row in range(400)], "logprob": scores, "correct": y})
    table.assign(latency=np.linspace(0.1, 2, 400)).to_csv(tmp_path / "api.csv", index=False)
    return table, X, y


def test_a_table_of_log_probabilities_is_a_score_file(run, log_probabilities):
    table, X, y = log_probabilities
    result = run("compare api.csv --task responses --methods platt --json")
    summary = json.loads(result.stdout)
    assert (summary["recommended"], summary["tests"]["cross-validation"]["n_independent"]) == ("platt", 200)
    assert "log-probabilities" in result.stderr
    assert "warning" not in result.stderr

    expected = skprobe.PlattCalibrator().fit(X, y).predict_proba(X)[:, 1]
    words = table.assign(correct=np.where(y, "Yes", "no"), logprob=np.exp(table.logprob))
    words.rename(columns={"logprob": "p"}).to_csv("words.csv", index=False)
    for holdout in ("api.csv", "words.csv --probabilities"):
        run(f"fit {holdout} --task responses --method platt -o c.h5 --force")
        run("predict c.h5 api.csv -o out.csv")
        np.testing.assert_allclose([float(row["probability"]) for row in read_csv("out.csv")], expected, rtol=1e-6)


def test_log_probabilities_without_the_flag_get_a_warning_that_names_it(run, log_probabilities):
    table, *_ = log_probabilities
    run("fit api.csv -o c.h5", error="pass --task responses")
    for name, evidence in (("logprob", "by its name"), ("score", "as none is above 0")):
        pd.DataFrame({name: table.logprob, "label": table.correct}).to_csv("plain.csv", index=False)
        warnings = run("fit plain.csv --logits --method platt -o c.h5 --force").stderr
        assert f"{evidence}. If they are those of a language model's responses, pass --task responses" in warnings


def test_bad_tables_of_responses_are_refused(run, log_probabilities):
    table, *_ = log_probabilities
    table.assign(logprob=-table.logprob).to_csv("losses.csv", index=False)
    run("fit losses.csv --task responses -o c.h5", error="line 2: log-probabilities cannot be")
    table.assign(mean_logprob=table.logprob / 3).to_csv("two.csv", index=False)
    run("fit two.csv --task responses -o c.h5", error="'logprob', 'mean_logprob'. Name one with --score-columns")
    run("fit api.csv --task responses --classes a,b -o c.h5", error="--classes is not for responses")
    run("fit api.csv --task tokens -o c.h5", error="--task tokens needs a cache")
