import json
import pickle

import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from skprobe.messages import CalibrationWarning
from skprobe.network.copies import working_copy
from skprobe.network.loading import load_model

transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")

SIZES = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}


def text_model(kind="bert", head="AutoModelForSequenceClassification", **options):
    config = transformers.AutoConfig.for_model(kind, vocab_size=9, max_position_embeddings=12, **SIZES, **options)
    return getattr(transformers, head).from_config(config).eval()


def saved(folder, model, pad_token="pad"):
    words = {word: index for index, word in enumerate(["end", "pad", "unknown", "good", "bad", "film"])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "unknown"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token=pad_token, eos_token="end", padding_side="left"
    )
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
    return str(folder)


@pytest.mark.slow
def test_a_published_text_classifier(capfd):
    try:
        loaded = load_model("hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    except OSError as error:
        pytest.skip(f"needs a download: {error}")
    logits = loaded.module(**loaded.preprocessor.tokenize(["A wonderful film.", "Dreadful."], None)).logits
    assert [loaded.class_names[column] for column in logits.argmax(1)] == ["POSITIVE", "NEGATIVE"]
    assert loaded.preprocessor.record["max_length"] == 512
    assert capfd.readouterr() == ("", "")


def test_names_that_are_only_in_label2id_are_used(tmp_path):
    model = text_model(num_labels=3)
    model.config.label2id = {"owl": 0, "dog": 2, "cat": 1}
    assert load_model(model).class_names == load_model(saved(tmp_path, model)).class_names == ["owl", "cat", "dog"]
    model.config.label2id = {"owl": 0, "cat": 1}
    assert load_model(model).class_names is None


def test_two_orders_of_the_same_names_are_warned_of():
    model = text_model(id2label={0: "no", 1: "yes"}, label2id={"yes": 0, "no": 1})
    with pytest.warns(CalibrationWarning, match="another in label2id"):
        assert load_model(model).class_names == ["no", "yes"]


def test_a_trainers_output_folder_is_answered_with_its_checkpoints(tmp_path):
    saved(tmp_path / "checkpoint-2", text_model())
    with pytest.raises(ValueError, match="is no model, but holds some"):
        load_model(str(tmp_path))


def test_a_folder_is_the_same_model_wherever_it_lies(tmp_path):
    model = text_model(id2label={0: "no", 1: "yes"})
    first, second = load_model(saved(tmp_path / "a", model)), load_model("hf:" + saved(tmp_path / "b", model))
    assert first.class_names == load_model(model).class_names == ["no", "yes"]
    assert first.preprocessor.record == json.loads(json.dumps(second.preprocessor.record))
    assert_close(first.module.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("kind", "limit", "pad_token"), [("bert", 12, "pad"), ("roberta", 10, "pad"), ("gpt2", 12, None)]
)
def test_texts_are_padded_on_the_right_and_cut_to_the_limit(tmp_path, kind, limit, pad_token):
    loaded = load_model(saved(tmp_path, text_model(kind), pad_token))
    tokenize = pickle.loads(pickle.dumps(loaded.preprocessor)).tokenize
    batch = tokenize(["good", "bad " * 40], ["film", "film"])
    assert batch["attention_mask"].tolist() == [[1, 1] + [0] * (limit - 2), [1] * limit]
    assert_close(working_copy(loaded.module)(**batch).logits[:1], loaded.module(**tokenize(["good"], ["film"])).logits)
    assert loaded.class_names is None


@pytest.mark.parametrize("kind", ["bert", "deberta-v2"])
def test_a_folder_without_its_tokenizer_reads_no_texts(tmp_path, kind):
    text_model(kind).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="tokenizer.save_pretrained"):
        load_model(tmp_path).preprocessor.tokenize(["good"], None)


@pytest.mark.parametrize("head", ["AutoModel", "AutoModelForMaskedLM", "AutoModelForTokenClassification"])
def test_a_model_that_is_no_classifier_is_refused(tmp_path, head):
    with pytest.raises(ValueError, match="no trained head.*weights="):
        load_model(saved(tmp_path, text_model(head=head)), task="classes")


def test_a_head_is_never_random_whatever_the_config_says(tmp_path):
    saved(tmp_path, text_model(head="AutoModel"))
    path = tmp_path / "config.json"
    path.write_text(path.read_text().replace("BertModel", "BertForSequenceClassification"))
    with pytest.raises(ValueError, match="classifier.bias.*random"):
        load_model(tmp_path)


def test_a_multi_label_model_names_its_task(tmp_path):
    assert load_model(saved(tmp_path, text_model(problem_type="multi_label_classification"))).task == "multilabel"


def test_code_in_a_folder_is_not_run(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    (tmp_path / "own.py").write_text("raise SystemExit")
    with pytest.raises(ValueError, match="never runs"):
        load_model(tmp_path)


@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_weights_supply_a_head_of_another_size(tmp_path, kind):
    folder = saved(tmp_path, text_model(kind, "AutoModel", id2label={0: "no", 1: "yes"}))
    state = text_model(kind, num_labels=5).state_dict()
    torch.save({"state_dict": {f"model.{key}": value for key, value in state.items()}}, tmp_path / "w.ckpt")
    loaded = load_model(folder, tmp_path / "w.ckpt")
    assert loaded.class_names is None
    assert_close(loaded.module.state_dict(), state)


def test_weights_without_a_head_are_refused(tmp_path):
    saved(tmp_path / "base", text_model(head="AutoModel"))
    with pytest.raises(ValueError, match="lacks 'classifier.bias'"):
        load_model(saved(tmp_path / "tuned", text_model()), tmp_path / "base" / "model.safetensors")


@pytest.mark.parametrize("weights", [None, "model.safetensors"])
def test_an_image_classifier(tmp_path, weights):
    categories = pytest.importorskip("torchvision").models.ResNet18_Weights.DEFAULT.meta["categories"]
    config = transformers.ViTConfig(image_size=16, patch_size=8, id2label=dict(enumerate(categories)), **SIZES)
    model = transformers.ViTForImageClassification(config).eval()
    processor = transformers.ViTImageProcessor(size={"height": 16, "width": 16}, image_mean=[0.1, 0.2, 0.3])
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    loaded, image = load_model(tmp_path, weights and tmp_path / weights), Image.radial_gradient("L").convert("RGB")
    arguments = pickle.loads(pickle.dumps(loaded.preprocessor)).prepare([image])
    expected = model(**processor(image, return_tensors="pt")).logits
    assert_close(loaded.module(**arguments.kwargs).logits, expected)
    assert loaded.preprocessor.record["image_mean"] == [0.1, 0.2, 0.3]
    assert "n01440764" in loaded.class_aliases[0]
