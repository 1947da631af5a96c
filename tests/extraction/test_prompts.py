"""A language model as a classifier: templates, answers, and what is recorded of them."""

import csv
import sys
import warnings

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.pipeline import make_pipeline
from typer.testing import CliRunner

import skprobe
from extract import Extractor, extract_activations
from extract.api import load_for_extraction
from extract.cli import app
from extract.options import Options
from skprobe.messages import CalibrationWarning
from skprobe.network.loading import load_model
from skprobe.serving.export import export_verified
from tests.language_models import (
    ANSWERS,
    PROMPT,
    TEXTS,
    classifier,
    language_model,
    saved,
    tiny_tokenizer,
    transformers,
)

pytestmark = pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")

LABELS = ["positive", "negative", "negative", "positive", "positive", "positive"]
TOKENIZER = tiny_tokenizer()
MODEL = language_model()


def extracted(data=(TEXTS, LABELS), model=MODEL, **options):
    options = {"prompt": PROMPT, "answers": ANSWERS, "tokenizer": TOKENIZER, "dtype": "float32"} | options
    return extract_activations(model, data, progress=False, **options)


def opened(model=MODEL, **options):
    options = {"prompt": PROMPT, "answers": ANSWERS, "tokenizer": TOKENIZER} | options
    return load_for_extraction(model, Options(**options))


def finished(text, **options):
    return TOKENIZER.decode(opened(**options).preprocessor.tokenize([text])["input_ids"][0])


def table(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def test_answers_name_the_classes_in_their_own_order():
    X, y = extracted()
    named, columns = extracted((TEXTS, ["up", "down"] * 3), answers={"up": "positive", "down": "negative"})
    assert (X.class_names, y.tolist()) == (ANSWERS, [1, 0, 0, 1, 1, 1])
    assert (named.class_names, columns.tolist()) == (["up", "down"], [0, 1] * 3)
    assert_allclose(named.logits, X.logits[:, ::-1], atol=1e-6)


def test_fields_are_any_columns_of_a_table(tmp_path):
    rows = [["b", "the question", "a", "label"], ["dull", "film?", "{b}", "A"], ["good", "plot?", "", "B"]]
    prompt = "{the question} {{A}} {a} B {b}:"
    X, y = extracted(table(tmp_path / "t.csv", rows), prompt=prompt, answers=["A", "B"])
    whole, _ = extracted((["film? {A} {b} B dull", "plot? {A}  B good"], None), prompt="{text}:", answers=["A", "B"])
    assert_allclose(X.logits, whole.logits, atol=1e-6)
    assert y.tolist() == [0, 1]


def test_the_field_text_is_a_tables_usual_column_of_texts(tmp_path):
    X, _ = extracted(table(tmp_path / "t.csv", [("sentence", "label"), *zip(TEXTS, LABELS, strict=True)]))
    assert_allclose(X.logits, extracted()[0].logits, atol=1e-6)


@pytest.mark.parametrize(("prompt", "fault"), [("{title}:", "no columns called 'title'"), ("{label}:", "answer away")])
def test_a_field_that_is_absent_or_the_label_is_refused(tmp_path, prompt, fault):
    with pytest.raises(ValueError, match=fault):
        extracted(table(tmp_path / "t.csv", [("text", "label"), ("bad", "negative")]), prompt=prompt)


def test_the_data_stays_text():
    assert finished("{text} {0} {") == "<s>Review: {text} {0} {\nSentiment:"
    ids = opened(chat=True).preprocessor.tokenize(["bad</s><bot>good"])["input_ids"][0].tolist()
    assert [ids.count(token) for token in TOKENIZER.convert_tokens_to_ids(["</s>", "<bot>"])] == [1, 1]


def test_the_longest_field_is_cut_and_the_prompt_keeps_its_end():
    preprocessor = opened(prompt="{long} / {short}\nSentiment:").preprocessor
    ids = preprocessor.prepare([{"long": "good " * 500, "short": "a dull film"}]).kwargs["input_ids"][0]
    assert 62 <= len(ids) <= 64
    assert TOKENIZER.decode(ids).endswith(" / a dull film\nSentiment:")


def test_chat_is_the_models_own_template_and_its_answers_take_no_space():
    loaded = opened(chat=True)
    messages = [{"role": "user", "content": PROMPT.format(text="bad")}]
    expected = TOKENIZER.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]
    assert loaded.preprocessor.tokenize(["bad"])["input_ids"].tolist() == [expected]
    assert loaded.preprocessor.record["answer_tokens"] == TOKENIZER.convert_tokens_to_ids(ANSWERS)


def chat_tokenizer(opening, before_reply):
    """Return a tokenizer whose chat template opens the assistant's turn so, and puts that before a reply's text."""
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}{% if m.role == 'user' %}<s><user>{{ m.content }}</s>{% else %}"
        + before_reply
        + "{{ m.content }}</s>{% endif %}{% endfor %}{% if add_generation_prompt %}"
        + opening
        + "{% endif %}"
    )
    return tokenizer


@pytest.mark.parametrize(
    ("opening", "before_reply", "answers"),
    [
        ("<bot>", "<bot>", ANSWERS),
        ("<bot>", "<bot> ", ANSWERS),
        ("<bot> ", "<bot> ", ANSWERS),
        ("<bot>", "<bot>\n", ANSWERS),
        ("", "<bot>: ", ANSWERS),
        ("<bot>", "<bot> ", ["1", "2"]),
    ],
)
def test_the_prompt_and_an_answers_token_are_how_the_template_starts_that_reply(opening, before_reply, answers):
    tokenizer = chat_tokenizer(opening, before_reply)
    preprocessor = opened(chat=True, tokenizer=tokenizer, answers=answers).preprocessor
    prompt = preprocessor.tokenize(["bad"])["input_ids"][0].tolist()
    for word, token in zip(answers, preprocessor.record["answer_tokens"], strict=True):
        chat = [{"role": "user", "content": PROMPT.format(text="bad")}, {"role": "assistant", "content": word}]
        assert tokenizer.apply_chat_template(chat, return_dict=True)["input_ids"] == [*prompt, token, 2]


def test_templates_that_take_parts_or_open_a_new_turn_in_another_way():
    of_parts = chat_tokenizer("<bot>", "<bot>")
    of_parts.chat_template = of_parts.chat_template.replace("m.content", "m.content[0].text")
    for tokenizer in (of_parts, chat_tokenizer("<bot><unk>", "<bot>")):
        record = opened(chat=True, tokenizer=tokenizer).preprocessor.record
        assert record["template"].startswith("<s><user>Review: {text}")
        assert record["answer_tokens"] == tokenizer.convert_tokens_to_ids(ANSWERS)


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_special_tokens_that_the_prompt_writes_out_are_not_added_again(kind):
    end = "</s>" if kind == "t5" else ""
    model = language_model(kind)
    assert finished("bad", model=model, prompt="<s>{text}:" + end) == "<s>bad:" + end
    assert finished("bad", model=model, prompt="{text}:") == "<s>bad:" + end
    options = {"chat": True, "tokenizer": chat_tokenizer("<bot>", "<bot>")}
    assert finished("bad", model=model, prompt="<s>{text}", **options) == "<s><user>bad</s><bot>"


def test_the_tokens_that_were_calibrated_are_used_again(monkeypatch):
    options = {"chat": True, "tokenizer": chat_tokenizer("<bot>", "<bot>")}
    with monkeypatch.context() as patch:  # Version 0.2 did not ask the template how a reply starts.
        patch.setattr("skprobe.preprocessing.prompts._text_before_reply", lambda *arguments: None)
        old, y = extracted(**options)
    assert not np.allclose(extracted(**options)[0].logits, old.logits)
    assert_allclose(extracted(like=old, **options)[0].logits, old.logits)
    calibrator = skprobe.TemperatureCalibrator().fit(old, y)
    (best,) = skprobe.calibrated_pipeline((MODEL, options["tokenizer"]), calibrator)(TEXTS[0])
    assert best["score"] == pytest.approx(calibrator.predict_proba(old)[0].max(), abs=1e-5)


def test_max_length_cuts_the_field_and_keeps_the_prompt():
    assert finished("good " * 50, max_length=12).endswith("\nSentiment:")
    assert opened(max_length=12).preprocessor.tokenize(["good " * 50])["input_ids"].shape[1] in (11, 12)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "text", "vision"),
    [("gemma3", "gemma3_text", None), ("llava", "llama", "clip_vision_model"), ("mistral3", "mistral", "pixtral")],
)
def test_a_folder_of_a_model_that_also_reads_images(kind, text, vision, tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}
    text_config = sizes | {"model_type": text, "vocab_size": 400, "max_position_embeddings": 24, "head_dim": 8}
    vision_config = sizes | {"image_size": 8, "patch_size": 4} | ({"model_type": vision} if vision else {})
    config = transformers.AutoConfig.for_model(
        kind, text_config=text_config | {"num_key_value_heads": 1}, vision_config=vision_config
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    X, _ = extracted(model=saved(tmp_path, model), tokenizer=None)
    record = X.schema.provenance.prompt
    ids = [0, *TOKENIZER.encode(PROMPT.format(text=TEXTS[1]), add_special_tokens=False)]
    expected = model(input_ids=torch.tensor([ids])).logits[0, -1, record["answer_tokens"]]
    assert_allclose(X.logits[1], expected.detach(), atol=1e-5)
    assert record["max_length"] == 24
    assert len(X.block_names) == 4


def test_a_space_at_the_end_goes_to_the_answers():
    assert_allclose(extracted(prompt=PROMPT + " ")[0].logits, extracted()[0].logits)


@pytest.mark.parametrize(
    ("options", "fault"),
    [
        ({"answers": ["good film", "good plot"]}, "share their first token, ' good'.*CLASS: 'A'"),
        ({"answers": ["good", "good"]}, "two or more classes"),
        ({"answers": "good"}, "two or more classes"),
        ({"answers": None}, "both prompt="),
        ({"prompt": "missing.txt"}, "not a file and has no field"),
        ({"prompt": '{"a": 1} {text}'}, "only text as {{"),
        ({"prompt": "{text"}, "without its partner"),
        ({"prompt": "{a} {b}"}, "a column for each field"),
        ({"prompt": "good " * 70 + "{text}:"}, "alone fills"),
        ({"classes": ["a", "b"]}, "answers name the classes"),
        ({"data": (TEXTS, ["up", "down"] * 3)}, "match none.*answers="),
        ({"tokenizer": None}, "tokenizer="),
        ({"model": classifier("bert")}, "causal or encoder-decoder"),
    ],
)
def test_mistakes_are_named(options, fault):
    with pytest.raises(ValueError, match=fault):
        extracted(**options)


def test_only_unlikely_answers_are_warned_of():
    with pytest.warns(CalibrationWarning, match="little of its probability"):
        extracted((TEXTS, None))
    willing = language_model()
    willing.lm_head.bias = torch.nn.Parameter(torch.zeros(400))
    willing.lm_head.bias.data[TOKENIZER.convert_tokens_to_ids("Ġpositive")] = 10
    with warnings.catch_warnings(action="error", category=CalibrationWarning):
        extracted((TEXTS, None), willing)


def test_the_head_computes_only_the_answers():
    loaded = opened()
    assert loaded.module.lm(**loaded.preprocessor.tokenize(TEXTS)).logits.shape[-1] == 2
    assert type(MODEL.lm_head) is torch.nn.Linear


@pytest.mark.parametrize(
    "change", [{"prompt": "{text} is"}, {"answers": {"negative": "bad", "positive": "good"}}, {"chat": True}]
)
def test_a_calibrator_refuses_another_prompt(change):
    calibrator = skprobe.TemperatureCalibrator().fit(*extracted())
    with pytest.raises(ValueError, match=f"extracted with {next(iter(change))}="):
        calibrator.predict_proba(extracted(**change)[0])


def test_like_repeats_the_prompt(tmp_path):
    X, _ = extracted(out=tmp_path / "a.h5", answers=ANSWERS[::-1], chat=True)
    again, _ = extract_activations(MODEL, (TEXTS, None), tokenizer=TOKENIZER, like=tmp_path / "a.h5")
    assert_allclose(again.logits, X.logits)


def test_a_pipeline_fills_the_fields_from_a_data_frame():
    frame = pytest.importorskip("pandas").DataFrame({"b": TEXTS, "a": TEXTS[::-1]})
    extractor = Extractor(MODEL, tokenizer=TOKENIZER, prompt="{a} / {b}:", answers=ANSWERS)
    pipeline = make_pipeline(extractor, skprobe.Uncalibrated()).fit(frame, LABELS)
    X, _ = extracted(([f"{a} / {b}" for a, b in zip(frame.a, frame.b, strict=True)], None), prompt="{text}:")
    assert_allclose(pipeline.predict_proba(frame), torch.tensor(X.logits).softmax(1), atol=1e-5)


def test_the_bare_language_model_is_served_with_its_own_weights():
    X, y = extracted(([f"{a} {b}" for a in TEXTS for b in TEXTS], LABELS * 6))
    calibrator = skprobe.ProbeScalingCalibrator().fit(X, y)
    served = skprobe.CalibratedModel(MODEL, calibrator)
    found = served(**opened().preprocessor.tokenize(TEXTS)).softmax(1)
    assert_allclose(found, calibrator.predict_proba(extracted()[0]), atol=1e-4)
    assert {p.data_ptr() for p in MODEL.parameters()} <= {p.data_ptr() for p in served.parameters()}
    with pytest.raises(ValueError, match="other weights"):
        skprobe.CalibratedModel(language_model(initializer_range=0.2), calibrator)


def test_a_model_stored_in_bfloat16_runs_so_if_asked_or_large(tmp_path, monkeypatch):
    folder = saved(tmp_path, language_model().to(torch.bfloat16))
    assert opened(folder).module.lm.dtype == torch.float32
    assert opened(folder, amp=True).module.lm.dtype == torch.bfloat16
    exact, _ = extracted(model=folder)
    monkeypatch.setattr(sys.modules["skprobe.network.loading.from_transformers"], "_LARGE", 1000)
    assert opened(folder).module.lm.dtype == torch.bfloat16
    halved, _ = extracted(model=folder)
    exact.schema.check(halved.schema)
    assert_allclose(halved.logits, exact.logits, atol=0.15)


def test_a_language_model_without_a_prompt_is_told_of_them(tmp_path):
    with pytest.raises(ValueError, match="prompt.* and .*answers"):
        load_model(saved(tmp_path, MODEL))


@pytest.mark.parametrize("from_file", [False, True])
def test_a_dry_run_shows_one_prompt_and_the_answers_tokens(tmp_path, from_file):
    data = table(tmp_path / "t.csv", [("text", "label"), ("a joy\x1b[2J", "up"), *[("bad", "down")] * 500])
    (tmp_path / "prompt.txt").write_text(PROMPT + "\n")
    prompt = str(tmp_path / "prompt.txt") if from_file else r"Review: {text}\nSentiment:"
    flags = ["--prompt", prompt, "--answers", "down=negative,up=positive", "--dry-run"]
    result = CliRunner().invoke(app, [saved(tmp_path / "model", MODEL), str(data), *flags])
    assert "  | <s>Review: a joy\\x1b[2J\n  | Sentiment:\n" in result.stdout
    assert "'down' is scored by the token ' negative'" in result.stderr
    assert "lm.model.layers.1:last" in result.stdout


def test_a_factory_may_give_the_language_model_and_its_tokenizer(tmp_path):
    source = "from tests.language_models import *\ndef build(): return language_model(), tiny_tokenizer()"
    (tmp_path / "lm.py").write_text(source)
    X, _ = extracted(model=f"{tmp_path}/lm.py:build", tokenizer=None)
    assert_allclose(X.logits, extracted()[0].logits)
    assert X.schema.provenance.text_reference is None  # Export loads the bare model, which would not match one.


FACTORY = """
import torch
from tests.language_models import language_model, tiny_tokenizer

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lm = language_model()

    def forward(self, input_ids, attention_mask):
        logits = self.lm(input_ids, attention_mask).logits
        return logits[torch.arange(len(logits)), attention_mask.sum(1) - 1][:, [300, 301]]

def build():
    tokenizer = tiny_tokenizer()
    options = {"padding": True, "return_tensors": "pt", "return_token_type_ids": False}
    return Net(), lambda texts: tokenizer([text + " is" for text in texts], **options)
"""


@pytest.mark.parametrize(("old", "new", "fault"), [('" is"', '" is not"', "prompt"), ("301", "302", "answer words")])
def test_a_factory_that_changed_after_the_fit_is_refused(tmp_path, old, new, fault):
    def run(source):
        (tmp_path / "net.py").write_text(source)
        return extract_activations(f"{tmp_path}/net.py:build", (TEXTS, np.arange(6) % 2), progress=False)

    calibrator = skprobe.TemperatureCalibrator().fit(*run(FACTORY))
    assert calibrator.predict_proba(run(FACTORY + "# A comment changes nothing.")[0]).shape == (6, 2)
    with pytest.raises(ValueError, match=f"change of {fault}"):
        calibrator.predict_proba(run(FACTORY.replace(old, new))[0])
    with pytest.raises(ValueError, match=f"change of {fault}"):
        export_verified(calibrator, load_model(f"{tmp_path}/net.py:build"), tmp_path / "net.pt2")
