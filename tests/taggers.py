"""Tiny random taggers, with tokenizers of each kind and tagged texts to match."""

from functools import cache

import numpy as np
import torch

from tests.hugging_face import SIZES, tokenizers, transformers

TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]  # Not in sorted order.
WORDS = ["ada", "adams", "rome", "romes", "in", "is", "the", "#", ".", "king"]
TAG_OF = {"ada": "B-PER", "adams": "B-PER", "king": "I-PER", "rome": "B-LOC", "romes": "B-LOC"}
LIMIT = 16  # The most tokens that a tagger takes.

_CORPUS = ["ada rome in is the king"] * 4


def word_piece():
    pieces = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        "ada",
        "rome",
        "in",
        "is",
        "the",
        "#",
        ".",
        "##m",
        "##s",
        "king",
    ]
    return transformers.BertTokenizer(vocab={piece: index for index, piece in enumerate(pieces)})


def byte_level(add_prefix_space):
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.train_from_iterator(_CORPUS, _trainer([*"Ġadmsroeinthkg#."]))
    return _wrapped(core, add_prefix_space=add_prefix_space)


def sentence_piece():
    """Return a tokenizer that gives a lone mark of a word's start before "#" and "."."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    core.decoder = tokenizers.decoders.Metaspace()
    core.train_from_iterator(_CORPUS, _trainer([*"#."]))
    return _wrapped(core)


def _trainer(alphabet):
    special = ["<pad>", "<unk>", "<s>", "</s>"]
    return tokenizers.trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)


def _wrapped(core, **options):
    core.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 2), ("</s>", 3)]
    )
    names = {"pad_token": "<pad>", "unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **names, **options)


def tagger(tags=TAGS, **options):
    torch.manual_seed(0)
    options = {"vocab_size": 64, "max_position_embeddings": LIMIT, "initializer_range": 0.5, **SIZES, **options}
    return transformers.BertForTokenClassification(
        transformers.BertConfig(id2label=dict(enumerate(tags)), **options)
    ).eval()


@cache
def trained_tagger():
    """Return a tagger that has learned `TAG_OF`, and its tokenizer."""
    model = tagger(initializer_range=0.2)
    tokenizer = word_piece()
    words, tags = tagged_texts(64, seed=9, most_words=7)
    encoded = tokenizer(
        words, is_split_into_words=True, padding=True, truncation=True, max_length=LIMIT, return_tensors="pt"
    )
    labels = [
        [-100 if word is None else TAGS.index(own[word]) for word in encoded.word_ids(row)]
        for row, own in enumerate(tags)
    ]
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(30):
        optimizer.zero_grad()
        model(**encoded, labels=torch.tensor(labels)).loss.backward()
        optimizer.step()
    return model, tokenizer


def tagged_texts(n_texts, seed=0, most_words=4):
    """Return lists of words, and lists of tags. Nine in ten tags are as in `TAG_OF`, and the rest are random."""
    random = np.random.default_rng(seed)
    words = [random.choice(WORDS, random.integers(1, most_words + 1)).tolist() for _ in range(n_texts)]
    tags = [
        [TAG_OF.get(word, "O") if random.random() < 0.9 else str(random.choice(TAGS)) for word in text]
        for text in words
    ]
    return words, tags


def own_logits(model, tokenizer, texts):
    """Return the logits of each word's first piece, found as transformers' training recipe finds it."""
    rows = []
    for words in texts:
        encoded = tokenizer(words, is_split_into_words=True, return_tensors="pt")
        firsts = [encoded.word_ids().index(index) for index in range(len(words))]
        with torch.no_grad():
            rows.append(model(**encoded).logits[0, firsts])
    return torch.cat(rows).numpy()
