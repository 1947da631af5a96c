"""A tagger's pipeline gives what the calibrator gives the extracted rows of the same words."""

import numpy as np
import pytest

import skprobe
from extract import extract_activations
from tests.taggers import TAGS, byte_level, tagged_texts, tagger, trained_tagger, word_piece

pytestmark = pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")


def extract(model, data):
    return extract_activations(model, data, progress=False, dtype="float32")


@pytest.fixture(scope="module")
def fitted():
    model = trained_tagger()
    X, y = extract(model, tagged_texts(300))
    return model, skprobe.TemperatureCalibrator().fit(X, y), X, y


def by_name(calibrator, X):
    """Return each row's likeliest tag and its probability."""
    proba = calibrator.predict_proba(X)
    return [TAGS[column] for column in calibrator.classes_[proba.argmax(axis=1)]], proba.max(axis=1)


@pytest.mark.slow
def test_words_get_the_probabilities_of_their_rows_in_long_texts_too():
    model = tagger(), byte_level(False)
    calibrator = skprobe.ProbeScalingCalibrator().fit(*extract(model, tagged_texts(100)))
    texts, _ = tagged_texts(6, seed=1, most_words=40)
    tags, scores = by_name(calibrator, extract(model, texts)[0])
    pipeline = skprobe.calibrated_pipeline(model, calibrator, batch_size=3, aggregation_strategy="none")
    for inputs in (texts, ["  ".join(words) for words in texts]):
        entries = [entry for of_text in pipeline(inputs) for entry in of_text]
        assert [entry["word"] for entry in entries] == [word for words in texts for word in words]
        assert [entry["entity"] for entry in entries] == tags
        np.testing.assert_allclose([entry["score"] for entry in entries], scores, atol=2e-3)


def test_entities_have_their_text_place_and_probability(fitted):
    model, calibrator, *_ = fitted
    words = [["ada", "king", "is", "in", "rome", "."]]
    scores = calibrator.predict_proba(extract(model, words)[0]).max(axis=1)
    pipeline = skprobe.calibrated_pipeline(model, calibrator)
    person, place = pipeline(" Ada  King is in Rome.")
    assert person.pop("score") == pytest.approx(min(scores[:2]), abs=1e-4)
    assert person == {
        "entity_group": "PER",
        "word": "Ada  King",
        "start": 1,
        "end": 10,
        "start_word": 0,
        "end_word": 2,
    }
    assert (place["entity_group"], place["word"], place["start"]) == ("LOC", "Rome", 17)
    assert [entry["word"] for entry in pipeline(words[0], is_split_into_words=True)] == ["ada king", "rome"]
    assert pipeline(["", []]) == [[], []]
    with pytest.raises(TypeError, match="Input 1 is None"):
        pipeline(["ada", None])


def test_every_flagged_word_is_in_an_entry(fitted):
    model, calibrator, X, y = fitted
    policy = skprobe.DecisionPolicy(calibrator, min_recall=0.95, positive=["B-PER", "I-PER"], coverage=0.8).fit(X, y)
    texts, _ = tagged_texts(40, seed=2)
    new, _ = extract(model, texts)
    is_flagged = policy.flag(new)
    pipeline = skprobe.calibrated_pipeline(model, policy)
    words = [entry for of_text in pipeline(texts, aggregation_strategy="none") for entry in of_text]
    assert [entry["flag"] for entry in words] == is_flagged.tolist()
    assert [len(entry["prediction_set"]) for entry in words] == policy.predict_set(new).sum(axis=1).tolist()
    assert any(entry["flag"] and entry["entity"] == "O" for entry in words)

    covered = {
        (number, word)
        for number, entries in enumerate(pipeline(texts))
        for entry in entries
        for word in range(entry["start_word"], entry["end_word"])
        if entry["flag"]
    }
    assert set(zip(new.row_ids[is_flagged], new.positions[is_flagged, 0], strict=True)) <= covered


def test_other_tags_are_given_word_by_word():
    model = tagger(["NOUN", "VERB", "ADP", "DET", "X"]), word_piece()
    words, tags = tagged_texts(30)
    X, y = extract(model, (words, [[TAGS.index(tag) for tag in of_text] for of_text in tags]))
    entries = skprobe.calibrated_pipeline(model, skprobe.Uncalibrated().fit(X, y))(words[:1])[0]
    assert [entry["entity"] for entry in entries] == [X.class_names[row.argmax()] for row in X.logits[: len(words[0])]]
