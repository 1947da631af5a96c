"""Our logits are those of the user's own object: a pipeline, a sentence encoder with a head, or a cross-encoder."""

import pickle
import warnings

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.special import expit, softmax

import skprobe
from extract import Extractor, extract_activations
from skprobe.messages import CalibrationWarning
from skprobe.network.loading import load_model
from tests import hugging_face as hf
from tests import language_models as lm
from tests.hugging_face import transformers

pytestmark = pytest.mark.filterwarnings("error::skprobe.messages.CalibrationWarning")

TEXTS = hf.texts(12)
PAIRS = list(zip(TEXTS, TEXTS[::-1], strict=True))
DIFFERS = "logits differ from what the"


def extracted(model, inputs=TEXTS, **options):
    return extract_activations(model, (inputs, None), progress=False, dtype="float32", **options)[0]


def pipeline(model=None, tokenizer=None, **options):
    model = model or hf.bert()
    return transformers.pipeline("text-classification", model=model, tokenizer=tokenizer or hf.tokenizer(), **options)


def scores(pipe, inputs=TEXTS):
    rows = [{"text": row[0], "text_pair": row[1]} if isinstance(row, tuple) else row for row in inputs]
    by_name = [{entry["label"]: entry["score"] for entry in row} for row in pipe(rows, top_k=None)]
    return [[row[name] for name in pipe.model.config.id2label.values()] for row in by_name]


class Negating(transformers.TextClassificationPipeline):
    def preprocess(self, inputs, **options):
        return super().preprocess("not " + inputs, **options)


class ChangingOneText(transformers.TextClassificationPipeline):
    def preprocess(self, inputs, **options):
        return super().preprocess("bad" if inputs == max(TEXTS, key=len) else inputs, **options)


class Sharpening(transformers.TextClassificationPipeline):
    def _forward(self, model_inputs):
        return {"logits": 3 * super()._forward(model_inputs).logits}


class Broken(transformers.TextClassificationPipeline):
    def postprocess(self, *args, **options):
        raise RuntimeError("It cannot be called.")


@pytest.mark.parametrize(
    ("options", "inputs"),
    [
        ({"truncation": True, "max_length": 6}, TEXTS),
        ({"max_length": 6}, TEXTS),
        ({"truncation": False, "max_length": 6}, TEXTS),
        ({"truncation": True, "max_length": 9, "padding": "max_length"}, PAIRS),
        ({"truncation": "only_second", "max_length": 16}, PAIRS),
        ({"return_token_type_ids": False}, PAIRS),
        ({"split_special_tokens": True}, ["good <pad> film", "bad"]),
        ({"pipeline_class": Negating, "max_length": 6}, TEXTS),
    ],
)
def test_a_pipelines_own_tokens_are_used(options, inputs):
    pipe = pipeline(**options)
    X = extracted(pipe, inputs)
    assert_allclose(softmax(X.logits, axis=1), scores(pipe, inputs), atol=1e-5)


def test_an_ordinary_pipeline_is_recorded_as_its_model_and_tokenizer_are():
    expected = load_model((hf.bert(), hf.tokenizer()), max_length=6).preprocessor.record
    assert load_model(pipeline(truncation=True, max_length=6)).preprocessor.record == expected


@pytest.mark.parametrize("pipeline_class", [ChangingOneText, Sharpening])
def test_a_pipeline_that_still_differs_is_warned_of(pipeline_class):
    pipe = pipeline(pipeline_class=pipeline_class)
    with pytest.warns(CalibrationWarning, match=f"{DIFFERS} pipeline.*code of its own"):
        extracted(pipe)
    with pytest.warns(CalibrationWarning, match=DIFFERS):
        extract_activations(pipe, [(text, 0) for text in TEXTS], progress=False, no_labels=True)


def test_rows_that_max_length_leaves_whole_are_still_compared():
    with pytest.warns(CalibrationWarning, match="on 1 of 1 checked row"):
        extracted(pipeline(pipeline_class=Sharpening), ["good film", "bad " * 9], max_length=4)


def test_a_limit_that_only_we_apply_is_named_as_the_cause():
    tokenizer = hf.tokenizer()
    tokenizer.model_max_length = 5
    pipe = pipeline(tokenizer=tokenizer)
    with pytest.warns(CalibrationWarning, match="cuts them to 5 tokens.*max_length="):
        extracted(pipe, ["good", "bad " * 100, "dull", "fine", "film"])
    assert_allclose(softmax(extracted(pipe, max_length=32).logits, axis=1), scores(pipe), atol=1e-5)


def test_an_object_that_cannot_be_called_does_not_stop_the_run():
    assert_allclose(extracted(pipeline(pipeline_class=Broken)).logits, hf.own_logits(hf.bert(), TEXTS), atol=1e-4)


def test_the_check_leaves_the_pipeline_alone_and_runs_once():
    pipe = pipeline(truncation=True, max_length=6)
    pipe.model.train()
    calls = []
    pipe.model.register_forward_hook(lambda *_: calls.append(1))
    before = pipe.tokenizer.backend_tokenizer.to_str(), torch.get_rng_state().tolist()
    extractor = Extractor(pipe)
    extractor.transform(TEXTS)
    assert (pipe.tokenizer.backend_tokenizer.to_str(), torch.get_rng_state().tolist()) == before
    assert (pipe.call_count, pipe.model.training) == (0, True)
    calls.clear()
    extractor.transform(["very very dull"])
    assert len(calls) == 1


def test_a_sigmoid_is_multi_label_unless_there_is_one_logit():
    assert extracted(pipeline(function_to_apply="sigmoid")).schema.task == "multilabel"
    extracted(pipeline(function_to_apply="sigmoid"), like=extracted(pipeline()))
    model = hf.bert(id2label={0: "toxic"}, problem_type="multi_label_classification")
    pipe = pipeline(model, function_to_apply="sigmoid")
    assert_allclose(expit(extracted(pipe).logits[:, 1:]), scores(pipe), atol=1e-5)


def test_an_image_pipeline_is_compared_too():
    class Flipping(transformers.ImageClassificationPipeline):
        def preprocess(self, image, **options):
            return super().preprocess(image.rotate(180), **options)

    model, processor = hf.vit()
    parts = {"model": model, "image_processor": processor}
    extracted(transformers.pipeline("image-classification", **parts), hf.pictures(4))
    with pytest.warns(CalibrationWarning, match=f"{DIFFERS} pipeline.*transform="):
        extracted(Flipping(**parts), hf.pictures(4))
    images = hf.pictures(5)
    images[1].putalpha(0)
    with pytest.warns(CalibrationWarning, match=r"1 of 4 checked rows.*\(row 1\).*transparent"):
        extracted(transformers.pipeline("image-classification", **parts), images)


def test_max_length_is_recorded_repeated_and_served():
    model = (hf.bert(), hf.tokenizer())
    X = extracted(model, max_length=4)
    cut = [" ".join(text.split()[:4]) for text in TEXTS]
    assert_allclose(X.logits, hf.own_logits(model[0], cut), atol=1e-4)
    assert_allclose(extracted(model, like=X).logits, X.logits)
    assert_allclose(Extractor(model, max_length=4).transform(TEXTS).logits, X.logits, atol=1e-4)
    with warnings.catch_warnings(action="ignore", category=CalibrationWarning):  # There are few rows.
        calibrator = skprobe.TemperatureCalibrator().fit(X, np.arange(12) % 2)
    served = skprobe.calibrated_pipeline(model, calibrator)
    assert_allclose(scores(served), calibrator.predict_proba(X), atol=1e-4)

    with pytest.raises(ValueError, match="like= was extracted with 4"):
        extracted(model, like=X, max_length=5)
    with pytest.raises(ValueError, match="more than the 32 tokens"):
        extracted(model, max_length=33)
    with pytest.raises(ValueError, match="max_length= is for texts"):
        extracted(hf.vit(), hf.pictures(2), max_length=4)
    with pytest.warns(CalibrationWarning, match="max_length= has no effect"):
        extracted(model, {"input_ids": torch.ones(2, 3, dtype=torch.int64)}, max_length=2)


def test_rows_that_were_fitted_with_the_plain_tokenizer_are_extracted_so_again():
    earlier = extracted((hf.bert(), hf.tokenizer()))
    X = extracted(pipeline(pipeline_class=Negating, max_length=6), like=earlier)
    assert_allclose(X.logits, earlier.logits)


def test_a_preprocessor_that_calls_the_object_pickles_and_takes_another_limit():
    preprocessor = load_model(pipeline(pipeline_class=Negating, max_length=3), max_length=5).preprocessor
    found = pickle.loads(pickle.dumps(preprocessor)).tokenize(["good " * 9, "bad"])["input_ids"]
    assert found.tolist() == [[9, 2, 2, 2, 2], [9, 3, 0, 0, 0]]


@pytest.fixture(scope="module")
def library():
    return pytest.importorskip("sentence_transformers", minversion="5.4")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["limit", "chat", "chat and prompt"])
def test_a_sentence_encoders_own_tokens_are_used(kind, library, tmp_path):
    tokenizer = lm.tiny_tokenizer()
    if kind == "limit":
        tokenizer.chat_template = None
    encoder = library.SentenceTransformer(hf.saved(tmp_path, lm.classifier("bert").bert, tokenizer), device="cpu")
    encoder[0].processing_kwargs = {"text": {"max_length": 12}}
    if kind == "chat and prompt":
        encoder.prompts["query"] = "Review "
        encoder.default_prompt_name = "query"
    head = torch.nn.Linear(16, 3)
    X = extracted((encoder, head), lm.TEXTS)
    assert_allclose(X.logits, head(torch.tensor(encoder.encode(lm.TEXTS))).detach(), atol=1e-4)
    assert X.schema.provenance.preprocessing["max_length"] == 12


@pytest.mark.slow
def test_an_encoder_with_its_own_encode_is_warned_of(library, tmp_path):
    class Normalising(library.SentenceTransformer):
        def encode(self, texts, **options):
            return super().encode(texts, normalize_embeddings=True, **options)

    encoder = Normalising(hf.saved(tmp_path, hf.bert().bert, hf.tokenizer()), device="cpu")
    with pytest.warns(CalibrationWarning, match=f"{DIFFERS} encoder"):
        extracted((encoder, torch.nn.Linear(8, 2)))


@pytest.mark.slow
@pytest.mark.parametrize("names", [{0: "LABEL_0"}, hf.NAMES])
def test_a_cross_encoder_scores_pairs(names, library, tmp_path):
    encoder = library.CrossEncoder(hf.saved(tmp_path, hf.bert(id2label=names), hf.tokenizer()), max_length=9)
    expected = encoder.predict(PAIRS, activation_fn=torch.nn.Identity()).reshape(len(PAIRS), -1)
    X, _ = extract_activations(encoder, PAIRS, progress=False)
    assert_allclose(X.logits[:, -len(names) :], expected, atol=1e-4)
    assert len(X.block_names) == 2
    with pytest.raises(ValueError, match="cross-encoder scores pairs"):
        extracted(encoder)

    with warnings.catch_warnings(action="ignore", category=CalibrationWarning):  # There are few rows.
        calibrator = skprobe.Uncalibrated().fit(X, np.arange(12) % 2)
    served = skprobe.calibrated_pipeline(encoder, calibrator)
    for size in (1, 5):
        found = [result["score"] for result in served(PAIRS, batch_size=size)]
        assert_allclose(found, calibrator.predict_proba(X).max(axis=1), atol=1e-4)


@pytest.mark.slow
def test_a_cross_encoder_that_is_a_language_model(library, tmp_path):
    tokenizer = lm.tiny_tokenizer()
    tokenizer.add_tokens(["yes", "no"])
    encoder = library.CrossEncoder(hf.saved(tmp_path, lm.language_model(), tokenizer))
    pairs = list(zip(lm.TEXTS, lm.TEXTS[::-1], strict=True))
    assert_allclose(expit(extracted(encoder, pairs).logits[:, 1]), encoder.predict(pairs), atol=1e-4)


def test_pairs_in_any_form():
    model = (hf.bert(), hf.tokenizer())
    expected = scores(pipeline(), PAIRS)
    for pairs in (PAIRS, [list(pair) for pair in PAIRS], np.array(PAIRS)):
        assert_allclose(softmax(extracted(model, pairs).logits, axis=1), expected, atol=1e-5)
    assert_allclose(softmax(Extractor(model).transform(PAIRS).logits, axis=1), expected, atol=1e-5)
    with pytest.raises(ValueError, match="Row 1 holds .*not two texts"):
        extracted(model, [("good", "bad"), ("good", None)])
