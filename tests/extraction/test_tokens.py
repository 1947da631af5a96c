"""Extraction for taggers: each form of data gives the rows that the model itself gives those words."""

import json
import warnings
from itertools import chain

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.data import DataLoader, TensorDataset

from extract import extract_activations
from skprobe import load_cache
from skprobe.messages import CalibrationWarning
from skprobe.reading import reading_lines
from tests import taggers
from tests.hugging_face import transformers
from tests.taggers import LIMIT, TAGS, own_logits, tagged_texts, tagger, word_piece

pytestmark = pytest.mark.filterwarnings("ignore:THE NETWORK IS NEAR CHANCE")

WORDS = [["ada", "adams", "is", "in", "rome"], ["#", "romes", "."]]
BIO = [["B-PER", "I-PER", "O", "O", "B-LOC"], ["O", "B-LOC", "O"]]
COLUMNS = [1, 2, 0, 0, 3, 0, 3, 0]


@pytest.fixture(scope="module")
def model():
    return tagger(), word_piece()


def extract(model, data, *path, **options):
    return extract_activations(model, data, *path, progress=False, **options)


def assert_has_the_example(model, X, y):
    np.testing.assert_allclose(X.logits, own_logits(*model, WORDS), atol=1e-4)
    assert y.tolist() == COLUMNS
    assert X.positions[:, 0].tolist() == [0, 1, 2, 3, 4, 0, 1, 2]


@pytest.mark.parametrize(
    ("make", "make_reference"),
    [
        (word_piece, word_piece),
        (taggers.sentence_piece, taggers.sentence_piece),
        (lambda: taggers.byte_level(True), lambda: taggers.byte_level(True)),
        (lambda: taggers.byte_level(False), None),
    ],
    ids=["word piece", "sentence piece", "bytes", "bytes without a prefix space"],
)
def test_a_word_is_its_first_piece(make, make_reference):
    network = tagger(max_position_embeddings=32)
    tokenizer = make()
    words, tags = tagged_texts(40)
    X, y = extract((network, tokenizer), (words, tags), batch_size=2)
    if make_reference is None:
        expected = own_logits(network, tokenizer, [[f" {word}" for word in text] for text in words])
    else:
        expected = own_logits(network, make_reference(), words)
    np.testing.assert_allclose(X.logits, expected, atol=1e-4)
    assert [TAGS[column] for column in y] == list(chain.from_iterable(tags))
    assert X.row_ids.tolist() == X.groups.tolist() == [number for number, text in enumerate(words) for _ in text]


def test_a_slow_tokenizer_gives_the_same_rows(model, tmp_path):
    vocabulary = model[1].get_vocab()
    (tmp_path / "vocab.txt").write_text("\n".join(sorted(vocabulary, key=vocabulary.get)))
    slow = transformers.BertJapaneseTokenizer(str(tmp_path / "vocab.txt"), word_tokenizer_type="basic")
    assert not slow.is_fast
    assert_has_the_example(model, *extract((model[0], slow), (WORDS, BIO)))


def test_a_pipeline_is_taken_as_the_model(model):
    pipeline = transformers.pipeline("ner", model=model[0], tokenizer=model[1], device="cpu")
    assert_has_the_example(model, *extract(pipeline, (WORDS, BIO)))


def test_ignored_words_are_context_but_not_rows(model):
    tags = [[1, -100, 0, 9, 3], [-100, -100, -100]]
    X, y = extract(model, (WORDS, tags), ignore_label=9)
    np.testing.assert_allclose(X.logits, own_logits(*model, WORDS)[[0, 2, 4]], atol=1e-4)
    assert (y.tolist(), X.positions[:, 0].tolist()) == ([1, 0, 3], [0, 2, 4])


def test_a_word_without_a_piece_keeps_its_row(model):
    with pytest.warns(CalibrationWarning, match="gives no token for the words"):
        X, y = extract(model, ([["ada", "\u200b", "rome"], []], [["B-PER", "O", "B-LOC"], []]))
    np.testing.assert_allclose(X.logits, own_logits(*model, [["ada", "[UNK]", "rome"]]), atol=1e-4)
    assert y.tolist() == [1, 0, 3]


def test_a_long_text_is_taken_in_overlapping_windows(model, tmp_path):
    words = np.random.default_rng(0).choice(["ada", "rome", "in", "is", "the"], 25).tolist()
    extract(model, ([words], [["O"] * 25]), tmp_path / "cache.h5")
    X, _ = load_cache(tmp_path / "cache.h5")
    first = own_logits(*model, [words[: LIMIT - 2]])
    second = own_logits(*model, [words[11:]])
    np.testing.assert_allclose(X.logits, np.concatenate([first[:13], second[2:]]), atol=1e-4)
    assert X.positions[:, 0].tolist() == list(range(25))


def test_unlabelled_words_and_raw_texts(model):
    for data in (WORDS, ["ada adams  is in rome", "#romes."]):
        X, y = extract(model, data)
        np.testing.assert_allclose(X.logits, own_logits(*model, WORDS), atol=1e-4)
        assert y is None


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ((WORDS, [BIO[0], ["O"]]), {}, r"Text 1 \('# romes .'\) has 3 words, but 1 tag"),
        ((WORDS, BIO[:1]), {}, "2 texts, but 1 list of tags"),
        ((WORDS, [BIO[0], ["O", "B-DATE", "O"]]), {}, "Input 1 .*'B-DATE'"),
        (([["ada", None]], [["O", "O"]]), {}, "Text 0 has None as its word 1"),
        ((WORDS[0], BIO[0]), {}, "one label for each text"),
        ((WORDS, BIO), {"augment": "mirror"}, "augment= is not for"),
    ],
)
def test_data_that_does_not_fit_is_refused(model, data, options, message):
    with pytest.raises(ValueError, match=message):
        extract(model, data, **options)


# Tag schemes.


@pytest.mark.parametrize(
    ("scheme", "tags"),
    [
        ("IO", [["I-PER", "I-PER", "O", "O", "I-LOC"], ["O", "I-LOC", "O"]]),
        ("IO", [[2, 2, 0, 0, 4], [0, 4, 0]]),
        ("BIOES", [["B-PER", "E-PER", "O", "O", "S-LOC"], ["O", "S-LOC", "O"]]),
    ],
)
def test_tags_are_written_in_the_model_s_scheme(model, scheme, tags):
    with pytest.warns(CalibrationWarning, match=f"from {scheme} to the model's BIO"):
        X, y = extract(model, (WORDS, tags))
    assert y.tolist() == COLUMNS
    assert f"rewritten from {scheme}" in "\n".join(reading_lines(X.schema))


def test_iob1_tags_are_not_taken_for_bio(model):
    with pytest.warns(CalibrationWarning, match="from IOB1 to the model's BIO"):
        _, y = extract(model, (WORDS, [["I-PER", "B-PER", "O", "O", "I-LOC"], ["O", "I-LOC", "I-LOC"]]))
    assert y.tolist() == [1, 1, 0, 0, 3, 0, 3, 4]


class Iob1Tagger(nn.Module):
    """Gives "ada" the tag I-PER, and every other word O."""

    class_names = TAGS

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding.from_pretrained(torch.eye(5)[[2 * (token == 5) for token in range(15)]])
        self.head = nn.Identity()

    def forward(self, input_ids):
        return self.head(self.embedding(input_ids)) * 3


def test_a_model_that_was_trained_on_iob1_is_recognised():
    model = Iob1Tagger(), word_piece()
    words = [["ada", "is", "in"]] * 3 + [["ada", "ada"]]
    iob1 = [["I-PER", "O", "O"]] * 3 + [["I-PER", "B-PER"]]
    options = {"task": "tokens", "blocks": ["embedding"]}
    _, y = extract(model, (words, iob1), **options)
    assert y.tolist() == [2, 0, 0] * 3 + [2, 1]
    with pytest.warns(CalibrationWarning, match="from BIO to the model's IOB1"):
        _, from_bio = extract(model, (words, [["B-PER", "O", "O"]] * 3 + [["B-PER", "B-PER"]]), **options)
    assert from_bio.tolist() == y.tolist()


# Files and tables.


def conll(line, between="\n", start=""):
    texts = [
        "".join(line.format(index=index, word=word, tag=tag) for index, (word, tag) in enumerate(zip(*text), start=1))  # noqa: B905
        for text in zip(WORDS, BIO, strict=True)
    ]
    return start + between.join(texts)


@pytest.mark.parametrize(
    ("name", "content", "column"),
    [
        ("a.txt", conll("{word} NN B-NP {tag}\n", start="-DOCSTART- -X- -X- O\n\n# sent_id = 1\n"), "4"),
        ("a.conll", conll("{word}\t{tag}\r\n", "\t\r\n\r\n# a comment\r\n", "\ufeff"), "2"),
        ("a.bio", conll("{tag}\t{word}\n"), "1"),
        ("a.tsv", conll("{word}\t{tag}\tNN\n", start="word\tner\tpos\n"), "ner"),
        ("a.iob2", conll("{index}\t{word}\t{tag}\t-\tsomeone\n", start="# text = ada adams\n"), "3"),
    ],
    ids=["CoNLL-2003", "Windows", "tag first", "header", "numbered"],
)
def test_conll_files(model, tmp_path, name, content, column):
    (tmp_path / name).write_bytes(content.encode())
    X, y = extract(model, tmp_path / name)
    assert_has_the_example(model, X, y)
    assert X.schema.provenance.reading["used"]["labels"]["names"] == [column]


def test_conll_u(tmp_path):
    rest = "\t_" * 6
    lines = ["# text = adas", f"1-2\tadas\t_\t_{rest}", f"1\tada\tada\tNOUN{rest}", f"2\tis\tbe\tVERB{rest}"]
    (tmp_path / "a.conllu").write_text("\n".join(lines))
    model = tagger(["VERB", "ADJ", "NOUN"]), word_piece()
    X, y = extract(model, tmp_path / "a.conllu")
    np.testing.assert_allclose(X.logits, own_logits(*model, [["ada", "is"]]), atol=1e-4)
    assert y.tolist() == [2, 0]


def test_a_conll_file_in_doubt_is_refused(model, tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("ada B-PER\nis\nin O\n")
    with pytest.raises(ValueError, match="line 2 has 1 column, and most lines have 2"):
        extract(model, path)
    path.write_text("ada B-PER B-LOC\nis O O\n")
    with pytest.raises(ValueError, match="several columns that hold the model's tags: '2', '3'"):
        extract(model, path)
    assert extract(model, path, label_column="3")[1].tolist() == [3, 0]


@pytest.mark.parametrize("form", ["frame", "records", "pairs", "a.jsonl", "a.csv", "a.tsv", "arrays.csv"])
def test_tables(model, tmp_path, form):
    frame = pd.DataFrame({"id": ["a", "b"], "tokens": WORDS, "ner_tags": BIO})
    path = tmp_path / form
    if form == "a.jsonl":
        path.write_text("\n".join(map(json.dumps, frame.to_dict("records"))))
    elif form == "arrays.csv":
        frame.assign(tokens=list(map(np.array, WORDS))).to_csv(path, index=False)
    else:
        frame.to_csv(path, index=False, sep="\t" if form == "a.tsv" else ",")
    in_memory = {"frame": frame, "records": frame.to_dict("records"), "pairs": list(zip(WORDS, BIO, strict=True))}
    X, y = extract(model, in_memory.get(form, path))
    assert_has_the_example(model, X, y)
    if form != "pairs":
        assert X.row_ids.tolist() == X.groups.tolist() == list("aaaaabbb")


@pytest.mark.slow
def test_a_dataset_s_numbers_are_matched_by_name(model, tmp_path):
    datasets = pytest.importorskip("datasets")
    datasets.disable_progress_bars()

    def dataset_with(names):
        tags = datasets.Sequence(datasets.ClassLabel(names=names))
        features = datasets.Features({"tokens": datasets.Sequence(datasets.Value("string")), "ner_tags": tags})
        numbers = [[sorted(TAGS).index(tag) for tag in text] for text in BIO]
        return datasets.Dataset.from_dict({"tokens": WORDS, "ner_tags": numbers}, features)

    dataset = dataset_with(sorted(TAGS))
    dataset.to_parquet(tmp_path / "a.parquet")
    for data in (dataset, (dataset["tokens"], dataset["ner_tags"]), tmp_path / "a.parquet"):
        assert_has_the_example(model, *extract(model, data))
    with pytest.raises(ValueError, match="match none of the 5 classes"):
        extract(model, dataset_with(["B-place", "B-person", "I-place", "I-person", "O"]))


# Tensors.


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(10, 6)
        self.lstm = nn.LSTM(6, 4, batch_first=True, bidirectional=True)
        self.head = nn.Linear(8, 3)

    def forward(self, tokens, mask=None):
        return self.head(self.lstm(self.embedding(tokens))[0])


@pytest.mark.filterwarnings("ignore:A row's result depends on its padding")
@pytest.mark.parametrize("form", ["arrays", "dataset", "loader", "ragged"])
def test_any_module_that_tags_tensors(form):
    network = Recurrent()
    tokens = torch.randint(10, (12, 5))
    tags = torch.randint(3, (12, 5)).masked_fill(tokens < 3, -100)
    data = {"arrays": (tokens, tags), "dataset": TensorDataset(tokens, tags)}
    data["loader"] = DataLoader(data["dataset"], batch_size=5, shuffle=True)
    lengths = [2 + row % 4 if form == "ragged" else 5 for row in range(12)]
    items = [(tokens[row, :length], tags[row, :length]) for row, length in enumerate(lengths)]
    X, y = extract(network, data.get(form, items), task="tokens")
    with torch.no_grad():
        expected = torch.cat([network(each[None])[0, labels >= 0] for each, labels in items])
    np.testing.assert_allclose(X.logits, expected, atol=1e-5)
    assert y.tolist() == torch.cat([labels[labels >= 0] for _, labels in items]).tolist()
    assert X.positions[:, 0].tolist() == torch.cat([(labels >= 0).nonzero()[:, 0] for _, labels in items]).tolist()


class Packing(Recurrent):
    """Its logits end with the batch's longest sequence, and not with the padding."""

    def forward(self, tokens, lengths):
        packed = pack_padded_sequence(self.embedding(tokens), lengths, batch_first=True, enforce_sorted=False)
        return self.head(pad_packed_sequence(self.lstm(packed)[0], batch_first=True)[0])


class Masking(Recurrent):
    def forward(self, tokens, pad_mask=None):
        return self.head(self.embedding(tokens).tanh().repeat(1, 1, 2)[..., :8])


def padded_tokens():
    """Return tokens that are padded with 0, tags that are too, and which positions are real."""
    torch.manual_seed(1)
    is_real = torch.arange(7) < torch.tensor([3, 7, 2, 5, 4, 1, 6, 4])[:, None]
    return torch.randint(1, 10, (8, 7)) * is_real, torch.randint(3, (8, 7)) * is_real, is_real


@pytest.mark.parametrize("form", ["lengths", "mask"])
def test_padding_gives_no_rows_whatever_marks_it(form):
    tokens, tags, is_real = padded_tokens()
    network, marks = (Packing(), is_real.sum(1)) if form == "lengths" else (Masking(), ~is_real)
    X, y = extract(network, TensorDataset(tokens, marks, tags), task="tokens", batch_size=3)
    with torch.no_grad():
        np.testing.assert_allclose(X.logits, network(tokens, marks)[is_real], atol=1e-5)
    assert y.tolist() == tags[is_real].tolist()
    assert any("padding" in line for line in reading_lines(X.schema))


def test_padding_that_nothing_marks_gets_a_warning():
    tokens, tags, is_real = padded_tokens()
    with pytest.warns(CalibrationWarning) as caught:
        extract(Masking(), (tokens, tags), task="tokens")
    assert any("padding becomes a row" in str(each.message) for each in caught)
    with pytest.warns(CalibrationWarning, match="'pad_mask' is not given") as caught:
        extract(Masking(), (tokens, tags.masked_fill(~is_real, -100)), task="tokens")
    assert not any("padding becomes a row" in str(each.message) for each in caught)


def test_a_repeated_last_token_is_not_taken_for_padding():
    tokens = [[1, 2], [3, 4, 5], [1, 2, 3, 9, 9], [9, 8, 7, 6, 5], [4, 5, 6]]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*padding")
        X, _ = extract(Recurrent(), (tokens, [[token % 3 for token in text] for text in tokens]), task="tokens")
    assert len(X) == 18


def test_an_npz_file_of_a_tokenizer_s_arrays(model, tmp_path):
    encoded = model[1](WORDS, is_split_into_words=True, padding=True, return_tensors="np")
    labels = np.full_like(encoded["input_ids"], -100)
    for row, tags in enumerate(BIO):
        for index, tag in enumerate(tags):
            labels[row, encoded.word_ids(row).index(index)] = TAGS.index(tag)
    np.savez(tmp_path / "data.npz", **encoded, labels=labels)
    X, y = extract(model, tmp_path / "data.npz")
    np.testing.assert_allclose(X.logits, own_logits(*model, WORDS), atol=1e-4)
    assert y.tolist() == COLUMNS


def test_a_type_stands_for_all_its_tags(model):
    tags = [["B-MISC", "I-MISC", "O", "O", "B-LOC"], BIO[1]]
    assert extract(model, (WORDS, tags), ignore_label="MISC")[1].tolist() == COLUMNS[2:]
    assert extract(model, (WORDS, tags), unknown="MISC")[1].tolist() == [-1, -1, *COLUMNS[2:]]


def test_like_repeats_the_ignored_tag(model, tmp_path):
    tags = [["B-MISC", "I-MISC", "O", "O", "B-LOC"], BIO[1]]
    extract(model, (WORDS, tags), out=tmp_path / "first.h5", ignore_label="MISC")
    assert extract(model, (WORDS, tags), like=tmp_path / "first.h5")[1].tolist() == COLUMNS[2:]


def test_tokenized_items_with_and_without_a_collator(model):
    items = []
    for words, tags in zip(WORDS, BIO, strict=True):
        encoded = model[1](words, is_split_into_words=True)
        labels = [-100] * len(encoded["input_ids"])
        for index, tag in enumerate(tags):
            labels[encoded.word_ids().index(index)] = TAGS.index(tag)
        items.append({**encoded, "labels": labels})
    loader = DataLoader(items, batch_size=2, collate_fn=transformers.DataCollatorForTokenClassification(model[1]))
    for data in (items, loader):
        X, y = extract(model, data)
        np.testing.assert_allclose(X.logits, own_logits(*model, WORDS), atol=1e-4)
        assert y.tolist() == COLUMNS
    items[1]["labels"] = [0, 3, 0]
    with pytest.raises(ValueError, match=r"Input 1 has the shape \(6,\), and its tags have the shape \(3,\)"):
        extract(model, items)


@pytest.mark.gpu
def test_a_gpu_gives_the_same_rows(model):
    assert_has_the_example(model, *extract(model, (WORDS, BIO), device="cuda"))
