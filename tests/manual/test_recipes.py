"""Each recipe of docs/recipes.md, run as it is written, and the refusals that point to that page."""

from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

from extract import extract_activations
from tests.manual.pages import blocks, read
from tests.photos import SIZES, photo

PAGE = "docs/recipes.md"

pytestmark = pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def recipe(heading):
    """Return the names that the page's shared imports define, and the blocks of code under one heading."""
    introduction, *sections = read(PAGE).split("\n## ")
    (section,) = (section for section in sections if section.startswith(heading))
    names = {"__name__": "page"}
    exec("".join(blocks(introduction, "python")), names)
    return names, blocks(section, "python")


def train(model, logits_of, labels, n_steps=40):
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(n_steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(logits_of(model), torch.as_tensor(labels)).backward()
        optimizer.step()
    return model.eval()


def check_served(names, model, new_inputs):
    """Check that the recipe's `probabilities` are those of `predict_proba`, and that they depend on the input."""
    calibrator = names["calibrator"]
    X_new, _ = extract_activations(model, (new_inputs, None), like=calibrator, dtype="float32")
    assert_allclose(names["probabilities"].detach(), calibrator.predict_proba(X_new), atol=1e-4)
    assert np.ptp(calibrator.predict_proba(names["X"]), axis=0).max() > 0.2


def customers(n_rows, seed):
    pd = pytest.importorskip("pandas")
    random = np.random.default_rng(seed)
    table = pd.DataFrame({"months": random.integers(1, 48, n_rows), "age": random.normal(40, 12, n_rows)})
    table["region"] = random.choice(["north", "east", "south", "west"], n_rows)
    table["plan"] = random.choice(["free", "basic", "pro"], n_rows)
    risk = 2 * (table["plan"] == "free") - table["months"] / 24 + random.normal(0, 0.5, n_rows)
    return table.assign(label=np.where(risk > 0, "leaves", "stays"))


def test_a_tabular_net():
    names, (network, rest) = recipe("A tabular net")
    exec(network + rest.partition("model = ")[0], names)
    training = customers(200, seed=0)
    inputs = names["encode"](training)
    torch.manual_seed(0)
    trained = train(names["TabularNet"](), lambda model: model(**inputs), (training["label"] == "leaves").to_numpy(int))
    torch.save(trained.state_dict(), "tabular.pt")
    customers(200, seed=1).to_csv("holdout.csv", index=False)
    new = customers(5, seed=2).drop(columns="label")
    new.to_csv("new.csv", index=False)

    exec(rest, names)
    assert names["served"].class_names == ["stays", "leaves"]
    assert list(names["X"].schema.block_sizes.values()) == [32, 16]
    check_served(names, trained, names["encode"](new))


def tiny_clip():
    from tests import hugging_face as hf

    torch.manual_seed(0)
    text = {"vocab_size": 10, "bos_token_id": 0, "eos_token_id": 2, "max_position_embeddings": 8, **hf.SIZES}
    vision = {"image_size": 8, "patch_size": 4, **hf.SIZES}
    config = hf.transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=8)
    return hf.transformers.CLIPModel(config).eval()


@pytest.mark.slow
def test_a_zero_shot_head():
    from tests import hugging_face as hf

    classes = ["cat", "dog", "owl"]
    core = hf.tokenizers.Tokenizer(hf.tokenizers.models.WordLevel({"?": 0, "cat": 3, "dog": 4, "owl": 5}, "?"))
    core.pre_tokenizer = hf.tokenizers.pre_tokenizers.Whitespace()
    tokenizer = hf.transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="?", model_max_length=8)
    images = hf.transformers.CLIPImageProcessor(size={"shortest_edge": 8}, crop_size={"height": 8, "width": 8})
    clip = tiny_clip()
    folder = hf.saved("tiny", clip, hf.transformers.CLIPProcessor(images, tokenizer))
    for column, name in enumerate(classes):
        Path("photos/val", name).mkdir(parents=True)
        tint = 60 * np.eye(3, dtype=int)[column]
        for seed in range(column, 90, 3):
            photo(seed, SIZES[seed % len(SIZES)], tint).save(f"photos/val/{name}/{seed}.jpg")
    photo(100, SIZES[0], (60, 0, 0)).save("new.jpg")

    names, (code,) = recipe("A CLIP-style")
    exec(code.replace("google/siglip-base-patch16-224", folder), names)
    assert list(names["X"].schema.block_sizes) == ["encoder.encoder.layers.0", "encoder.encoder.layers.1"]
    check_served(names, (names["model"], images), ["new.jpg"])

    tokens = tokenizer([f"a photo of a {name}." for name in classes], return_tensors="pt")["input_ids"]
    own_logits = clip(tokens, names["pixels"]).logits_per_image.detach()
    assert np.ptp(own_logits.numpy()) > 0.1
    assert_allclose(names["model"](names["pixels"]).detach(), own_logits, atol=1e-4)


def test_an_ensemble():
    torch.manual_seed(0)
    inputs = torch.randn(405, 4)
    labels = (inputs[:, :3] + 0.5 * torch.randn(405, 3)).argmax(dim=1)
    members = [nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 6), nn.ReLU(), nn.Linear(6, 3)) for _ in range(3)]
    for member in members:
        train(member, lambda model: model(inputs[:200]), labels[:200])

    names, (code,) = recipe("An ensemble")
    names.update(members=members, inputs=inputs[200:400], labels=labels[200:400], new_inputs=inputs[400:])
    exec(code, names)
    assert {block.split(".")[1] for block in names["X"].schema.block_sizes} == {"0", "1", "2"}
    mean = torch.stack([member(inputs[200:400]).softmax(dim=1) for member in members]).mean(dim=0)
    assert_allclose(np.exp(names["X"].logits), mean.detach(), atol=1e-5)
    check_served(names, names["model"], inputs[400:])
