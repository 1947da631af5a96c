"""Each recipe of docs/recipes.md, run as it is written, and the refusals that point to that page."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.io import wavfile
from sklearn.ensemble import RandomForestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder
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


class GraphNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.message = nn.Linear(3, 8)
        self.head = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2))

    def forward(self, x, edge_index, batch):
        nodes = self.message(x).relu()
        nodes = nodes.index_add(0, edge_index[1], nodes[edge_index[0]])
        return self.head(nodes.new_zeros(int(batch.max()) + 1, 8).index_add(0, batch, nodes))


@pytest.mark.filterwarnings("error:.*(padding|batch)")
def test_graphs():
    torch.manual_seed(0)
    sizes = torch.randint(3, 9, (60,)).tolist()
    graphs = [
        SimpleNamespace(x=torch.randn(size, 3) + index % 2, edge_index=torch.randint(size, (2, size + 2)), y=index % 2)
        for index, size in enumerate(sizes)
    ]
    gnn = GraphNet()
    names, (code,) = recipe("Graphs")
    names.update(gnn=gnn, graphs=graphs, new_graphs=graphs[:5])
    exec(code, names)
    alone = [gnn(graph.x, graph.edge_index, torch.zeros(len(graph.x), dtype=torch.int64)) for graph in graphs]
    assert_allclose(names["X"].logits, torch.cat(alone).detach(), atol=1e-4)
    assert list(names["X"].block_names) == ["gnn.head.1"]
    assert_allclose(names["probabilities"].detach(), names["calibrator"].predict_proba(names["X"])[:5], atol=1e-2)


def tiny_audio_classifier():
    from tests import hugging_face as hf

    torch.manual_seed(0)
    config = hf.transformers.Wav2Vec2Config(
        **hf.SIZES,
        conv_dim=(8, 8),
        conv_kernel=(10, 3),
        conv_stride=(5, 2),
        feat_extract_norm="layer",
        do_stable_layer_norm=True,
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        classifier_proj_size=8,
        initializer_range=0.5,
        id2label={0: "high", 1: "low"},
        label2id={"high": 0, "low": 1},
    )
    return hf.transformers.Wav2Vec2ForSequenceClassification(config).eval(), hf.transformers.Wav2Vec2FeatureExtractor()


def write_tone(path, hertz, seed):
    """Write a noisy tone of a random length, in mono at 8 kHz or in stereo at 16 kHz."""
    random = np.random.default_rng(seed)
    rate, n_channels = (8000, 1) if seed % 2 else (16000, 2)
    seconds = np.arange(int(rate * random.uniform(0.02, 0.08)))[:, None] / rate
    samples = np.sin(2 * np.pi * hertz * random.uniform(0.5, 1.5) * seconds)
    samples = samples + random.normal(0, 0.2, (len(seconds), n_channels))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    wavfile.write(path, rate, (9000 * samples).astype(np.int16))


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*padding")
def test_audio_clips():
    from tests import hugging_face as hf

    hf.saved("my-audio-classifier", *tiny_audio_classifier())
    for seed in range(64):
        name, hertz = ("high", 2000) if seed < 32 else ("low", 300)
        write_tone(f"clips/{name}/{seed}.wav", hertz, seed)
    write_tone("new.wav", 800, seed=103)

    names, (code,) = recipe("Audio clips")
    exec(code, names)
    assert names["served"].class_names == ["high", "low"]
    assert len(names["X"].block_names) >= 2

    # The clip that was served alone must get what predict_proba gives it when it is padded beside a longer one.
    batch = names["prepare"](["new.wav", max(Path("clips").glob("*/*.wav"), key=lambda path: path.stat().st_size)])
    assert batch["attention_mask"][0].float().mean() < 0.95
    X_new, _ = extract_activations(names["model"], (batch, None), like=names["calibrator"], dtype="float32")
    assert_allclose(names["probabilities"].detach(), names["calibrator"].predict_proba(X_new[:1]), atol=1e-4)
    assert np.ptp(names["calibrator"].predict_proba(names["X"]), axis=0).max() > 0.2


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
    first_only, _ = extract_activations(names["model"], (inputs, labels), blocks=["members.0.*"])
    assert {block.split(".")[1] for block in first_only.block_names} == {"0"}


def test_an_mlp_classifier():
    tables = {"train": customers(200, seed=0), "holdout": customers(200, seed=1)}
    tables["new"] = customers(20, seed=2).drop(columns="label")
    tables["new"].loc[0, "age"] = np.nan
    for name, table in tables.items():
        table.to_csv(f"{name}.csv", index=False)
    forest = RandomForestClassifier(5, min_samples_leaf=5, random_state=0)
    classifier = make_pipeline(OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1), forest)
    classifier.fit(tables["train"].drop(columns="label"), tables["train"]["label"])

    names, (fitting, serving, others) = recipe("scikit-learn's MLPClassifier")
    exec(fitting, names)
    with pytest.warns(UserWarning, match="earlier steps .* are not part of a CalibratedModel"):
        exec(serving, names)
    assert list(names["calibrated"].classes_) == names["served"].class_names == ["leaves", "stays"]
    assert np.ptp(names["probabilities"], axis=0).max() > 0.2
    assert_allclose(names["served_probabilities"].detach(), names["probabilities"], atol=2e-3)

    names["classifier"] = classifier
    exec(others, names)
    own = classifier.predict_proba(names["new"])
    assert np.array_equal(names["other_probabilities"].argmax(axis=1), own.argmax(axis=1))
    assert np.abs(names["other_probabilities"] - own).max() > 0.01


def refused(model, data, cause):
    with pytest.raises((TypeError, ValueError), match=f"{cause}.*{PAGE}"):
        extract_activations(model, data)


def small_net():
    return nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Linear(4, 2))


def test_sound_files_and_an_audio_pipeline_are_sent_to_the_page():
    from tests import hugging_face as hf

    paths = ["clips/high/0.wav", "clips/low/1.wav"]
    for seed, path in enumerate(paths):
        write_tone(path, 300, seed)
    Path("clips.csv").write_text("path,label\n" + "".join(f"{path},low\n" for path in paths))
    model, processor = tiny_audio_classifier()
    for network in (model, small_net()):
        for data in [
            (paths, [0, 1]),
            (list(map(Path, paths)), [0, 1]),
            "clips",
            paths[0],
            list(zip(paths, [0, 1], strict=True)),
        ]:
            refused(network, data, r"(not|no) images.*\.wav")
    refused(small_net(), "clips.csv", r"not images.*\.wav")
    refused(model, "clips.csv", "sound")
    pipeline = hf.transformers.pipeline("audio-classification", model=model, feature_extractor=processor, device="cpu")
    refused(pipeline, (paths, [0, 1]), "audio-classification")
    refused(hf.saved("saved", model, processor), (paths, [0, 1]), "no image or text classifier")


def test_a_bare_clip_model_is_sent_to_the_page():
    from tests import hugging_face as hf

    clip = tiny_clip()
    for model in (clip, (clip, hf.transformers.CLIPImageProcessor())):
        for inputs in (hf.pictures(4), torch.rand(4, 3, 8, 8), hf.texts(4)):
            refused(model, (inputs, None), "CLIPModel is not a classifier")


def test_a_table_of_numbers_is_sent_to_the_page():
    Path("numbers.csv").write_text("age,months,label\n31,4,0\n52.5,20,1\n")
    Path("mixed.csv").write_text("age,plan,label\n31,free,0\n52.5,pro,1\n")
    for data in ("numbers.csv", "mixed.csv", customers(4, seed=0)):
        refused(small_net(), data, "seems to hold features")


@pytest.mark.parametrize("kind", [list, tuple, nn.ModuleList])
@pytest.mark.parametrize("n_members", [2, 3])
def test_a_list_of_models_is_sent_to_the_page(kind, n_members):
    members = kind(small_net() for _ in range(n_members))
    refused(members, (torch.rand(4, 2), None), "of models. To calibrate an ensemble")
