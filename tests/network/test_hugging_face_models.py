"""Models as the Hugging Face libraries hold them, and the way back to a pipeline."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression

import skprobe
from extract import Extractor, extract_activations
from skprobe.network.loading import load_model
from skprobe.network.loading.from_encoder import _Prefixed
from skprobe.preprocessing.texts import TransformersTokenizer
from tests import hugging_face as hf
from tests.hugging_face import transformers

pytestmark = pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")

TEXTS = hf.texts(60)
LABELS = hf.labels_for(hf.own_logits(hf.bert(), TEXTS))
COLUMNS = [int(label == "negative") for label in LABELS]


def extracted(model, data=(TEXTS, LABELS), **options):
    return extract_activations(model, data, progress=False, dtype="float32", **options)


def adapted(model, **options):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, init_lora_weights=False, **{"task_type": "SEQ_CLS", **options})
    return peft.get_peft_model(model, config).eval()


def scores(pipeline, inputs, names, **options):
    results = pipeline(inputs, top_k=len(names), **options)
    return [[{entry["label"]: entry["score"] for entry in row}[name] for name in names] for row in results]


def test_a_model_with_its_tokenizer_in_any_form(tmp_path):
    model = hf.bert()
    tokenizer = hf.tokenizer()
    tokenizer.padding_side = "left"
    for given, options in [
        (model, {"tokenizer": tokenizer}),
        (model, {"tokenizer": hf.saved(tmp_path, tokenizer)}),
        ((model, tokenizer), {}),
        (transformers.pipeline("text-classification", model=model, tokenizer=tokenizer), {}),
    ]:
        X, y = extracted(given, **options)
        assert_allclose(X.logits, hf.own_logits(model, TEXTS), atol=1e-4)
        assert y.tolist() == COLUMNS
    assert tokenizer.padding_side == "left"


def test_what_is_no_classifier_of_one_label_is_noticed():
    multi = hf.bert(problem_type="multi_label_classification")
    for model in (multi, transformers.pipeline("text-classification", model=multi, tokenizer=hf.tokenizer())):
        assert load_model(model).task == "multilabel"
    judge = hf.bert(label2id={"entailment": 0, "contradiction": 1})
    with pytest.raises(ValueError, match="Zero-shot pipelines are not supported"):
        extracted(transformers.pipeline("zero-shot-classification", model=judge, tokenizer=hf.tokenizer()))
    with pytest.raises(ValueError, match="tokenizer="):
        extracted(hf.bert())


def test_a_model_without_a_classification_head_is_named_as_the_cause(tmp_path):
    text = {"vocab_size": 10, "bos_token_id": 0, "eos_token_id": 1, **hf.SIZES}
    vision = {"image_size": 8, "patch_size": 4, **hf.SIZES}
    clip = transformers.CLIPModel(transformers.CLIPConfig(text_config=text, vision_config=vision))
    for model, data in [(clip, {"pixel_values": torch.rand(4, 3, 8, 8)}), ((clip, hf.tokenizer()), TEXTS)]:
        with pytest.raises(ValueError, match="CLIPModel is not a classifier.*docs/recipes.md"):
            extracted(model, (data, None))
    with pytest.raises(ValueError, match="CLIPModel, with no trained head.*docs/recipes.md"):
        extracted(hf.saved(tmp_path, clip))


def test_a_classifier_that_fails_on_its_inputs_is_not_blamed():
    with pytest.raises(ValueError, match="The model failed on a batch of int64"):
        extracted(hf.bert(), ({"input_ids": torch.full((4, 3), 99)}, None))


def test_a_revision_reaches_every_file(tmp_path, monkeypatch):
    folder = hf.saved(tmp_path, hf.bert(), hf.tokenizer())
    asked = []
    for auto in ("AutoConfig", "AutoModelForSequenceClassification", "AutoTokenizer"):
        real = getattr(transformers, auto).from_pretrained

        def from_the_folder(pretrained_model_name_or_path, real=real, revision=None, **options):
            if pretrained_model_name_or_path != folder:
                asked.append((pretrained_model_name_or_path, revision))
            return real(folder, **options)

        monkeypatch.setattr(getattr(transformers, auto), "from_pretrained", from_the_folder)
    monkeypatch.setattr("skprobe.network.loading.is_adapter", lambda name: False)
    X, _ = extracted("hf:team/model@refs/pr/3")
    assert asked == [("team/model", "refs/pr/3")] * 3
    assert X.schema.provenance.model == "hf:team/model@refs/pr/3"


@pytest.mark.slow
def test_a_peft_model_has_the_names_and_arguments_of_the_model_inside():
    pandas = pytest.importorskip("pandas")
    model = adapted(hf.bert())
    X, y = extracted(model, tokenizer=hf.tokenizer())
    assert (X.class_names, y.tolist(), len(X.block_names)) == (["POSITIVE", "NEGATIVE"], COLUMNS, 2)
    assert_allclose(X.logits, hf.own_logits(model, TEXTS), atol=1e-4)
    X, _ = extracted(model, pandas.DataFrame({"text": ["good"], "text_pair": ["bad film"]}), tokenizer=hf.tokenizer())
    assert_allclose(
        X.logits, model(**hf.tokenizer()("good", "bad film", return_tensors="pt")).logits.detach(), atol=1e-4
    )
    assert load_model(adapted(hf.bert(problem_type="multi_label_classification"))).task == "multilabel"


def test_an_adapter_folder_over_a_base_without_a_head(tmp_path):
    base = hf.saved(tmp_path / "base", hf.bert().bert, hf.tokenizer())
    names = {0: "owl", 1: "cat", 2: "dog"}
    model = adapted(transformers.AutoModelForSequenceClassification.from_pretrained(base, id2label=names))
    folder = hf.saved(tmp_path / "adapter", model)
    first, _ = extracted(folder, TEXTS)
    assert_allclose(first.logits, hf.own_logits(model, TEXTS), atol=1e-4)
    assert first.class_names is None
    model.config.save_pretrained(folder)
    second, _ = extracted(folder, TEXTS, like=first)
    assert second.class_names == ["owl", "cat", "dog"]

    headless = adapted(transformers.AutoModelForSequenceClassification.from_pretrained(base), task_type=None)
    with pytest.raises(ValueError, match="classifier.weight.*would be random"):
        extracted(hf.saved(tmp_path / "headless", headless))


def test_a_prompted_adapter(tmp_path):
    base = hf.saved(tmp_path / "base", hf.language_model(), hf.tokenizer())
    model = adapted(transformers.AutoModelForCausalLM.from_pretrained(base), task_type="CAUSAL_LM")
    expected = model(**hf.tokenizer()("dull plot very", return_tensors="pt", return_token_type_ids=False)).logits
    options = {"prompt": "{text} very", "answers": ["good", "bad"], "tokenizer": hf.tokenizer()}
    for given in (model, hf.saved(tmp_path / "adapter", model)):
        assert_allclose(extracted(given, ["dull plot"], **options)[0].logits, expected[:, -1, 2:4].detach(), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("n_classes", [2, 3])
def test_a_sentence_encoder_with_a_head(n_classes, tmp_path):
    library = pytest.importorskip("sentence_transformers")
    folder = hf.saved(tmp_path, hf.bert().bert, hf.tokenizer())
    encoder = library.SentenceTransformer(folder, prompts={"query": "very "}, default_prompt_name="query", device="cpu")
    encoder.max_seq_length = 8
    embeddings = encoder.encode(TEXTS)
    labels = np.resize(["owl", "cat", "dog"][:n_classes], len(TEXTS))
    head = LogisticRegression().fit(embeddings, labels)
    X, y = extracted((encoder, head), (TEXTS, labels))
    assert (X.class_names, len(X.block_names)) == (head.classes_.tolist(), 2)
    assert_allclose(torch.tensor(X.logits).softmax(1), head.predict_proba(embeddings), atol=1e-4)

    calibrator = skprobe.ProbeScalingCalibrator().fit(X, y)
    pipeline = skprobe.calibrated_pipeline((encoder, head), calibrator)
    assert_allclose(scores(pipeline, TEXTS, X.class_names, batch_size=7), calibrator.predict_proba(X), atol=1e-4)
    assert skprobe.CalibratedModel((encoder, head), calibrator).class_names == X.class_names

    linear = torch.nn.Linear(8, n_classes)
    X, _ = extracted(torch.nn.Sequential(encoder, linear), TEXTS)
    assert_allclose(X.logits, linear(torch.tensor(embeddings)).detach(), atol=1e-4)
    with pytest.raises(ValueError, match=r"as \(encoder, head\)"):
        extracted(encoder)


def test_an_encoders_tokenizer_that_version_0_2_pickled_keeps_its_prefix():
    inner = TransformersTokenizer.for_model(hf.tokenizer(), hf.bert())
    restored = _Prefixed.__new__(_Prefixed)
    restored.__setstate__({"prefix": "very ", "tokenize": inner})
    assert torch.equal(restored.tokenize(["good"])["input_ids"], inner.tokenize(["very good"])["input_ids"])


def test_back_to_a_text_pipeline(tmp_path):
    original = transformers.pipeline("text-classification", model=hf.bert(), tokenizer=hf.tokenizer())
    calibrator = skprobe.ProbeScalingCalibrator().fit(*extracted(original))
    skprobe.save(calibrator, tmp_path / "fit.h5")
    pipeline = skprobe.calibrated_pipeline(original, tmp_path / "fit.h5")
    new = [*hf.texts(6, seed=1), "good " * 100]
    expected = calibrator.predict_proba(extracted(original, new)[0])
    assert isinstance(pipeline, transformers.TextClassificationPipeline)
    for size in (1, 3):
        assert_allclose(scores(pipeline, new, ["POSITIVE", "NEGATIVE"], batch_size=size), expected, atol=1e-4)
    assert pipeline(new[0]) == [{"label": hf.NAMES[expected[0].argmax()], "score": pytest.approx(expected[0].max())}]
    assert_allclose(hf.own_logits(original.model, TEXTS), hf.own_logits(hf.bert(), TEXTS))

    short = hf.tokenizer()
    short.model_max_length = 4
    as_fitted = skprobe.calibrated_pipeline((hf.bert(), short), calibrator)
    assert_allclose(scores(as_fitted, new, ["POSITIVE", "NEGATIVE"]), expected, atol=1e-4)
    other = hf.tokenizer()
    other.add_tokens(["superb"])
    for model, cause in [((hf.bert(seed=1), hf.tokenizer()), "other weights"), ((hf.bert(), other), "preprocessing")]:
        with pytest.raises(ValueError, match=cause):
            skprobe.calibrated_pipeline(model, calibrator)


def test_back_to_an_image_pipeline():
    model, processor = hf.vit()
    original = transformers.pipeline("image-classification", model=model, image_processor=processor)
    images = hf.pictures(60)
    X, y = extracted(original, (images, LABELS))
    calibrator = skprobe.ProbeScalingCalibrator().fit(X, y)
    pipeline = skprobe.calibrated_pipeline(original, calibrator)
    assert isinstance(pipeline, transformers.ImageClassificationPipeline)
    for size in (1, 2):
        found = scores(pipeline, images[:3], X.class_names, batch_size=size)
        assert_allclose(found, calibrator.predict_proba(X[:3]), atol=1e-4)


def test_a_prompt_goes_through_an_extractor_like_and_a_pipeline(tmp_path):
    pandas = pytest.importorskip("pandas")
    folder = hf.saved(tmp_path, hf.language_model(), hf.tokenizer())
    frame = pandas.DataFrame({"first": TEXTS, "second": TEXTS[::-1]})
    options = {"prompt": "{first} not {second} very", "answers": {"positive": "good", "negative": "bad"}}
    X = Extractor(folder, dtype="float32", **options).fit_transform(frame, LABELS)
    calibrator = skprobe.ProbeScalingCalibrator().fit(X, LABELS)
    expected = calibrator.predict_proba(X[:3])
    assert_allclose(
        calibrator.predict_proba(Extractor(folder, like=calibrator).transform(frame[:3])), expected, atol=2e-3
    )
    pipeline = skprobe.calibrated_pipeline(folder, calibrator)
    assert_allclose(scores(pipeline, frame[:3].to_dict("records"), calibrator.classes_), expected, atol=1e-4)
    with pytest.raises(ValueError, match="contradict.*like.*prompt"):
        Extractor(folder, like=calibrator, **options | {"prompt": "{first} {second}"}).transform(frame[:3])
