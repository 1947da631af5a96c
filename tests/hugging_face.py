"""Tiny random models of transformers, with a tokenizer and texts to match."""

import numpy as np
import pytest
import torch
from PIL import Image

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

WORDS = ["good", "bad", "film", "plot", "dull", "fine", "very", "not"]
NAMES = {0: "POSITIVE", 1: "NEGATIVE"}  # Not in sorted order.
SIZES = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}


def tokenizer():
    vocabulary = {word: index for index, word in enumerate(["<pad>", "<unk>", *WORDS])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        unk_token="<unk>",
        model_input_names=["input_ids", "token_type_ids", "attention_mask"],
    )


def bert(seed=0, **options):
    torch.manual_seed(seed)
    options = {"id2label": NAMES, "initializer_range": 0.5, **SIZES, **options}
    config = transformers.BertConfig(vocab_size=10, max_position_embeddings=32, **options)
    return transformers.BertForSequenceClassification(config).eval()


def language_model():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=10, max_position_embeddings=32, initializer_range=0.5, **SIZES)
    return transformers.LlamaForCausalLM(config).eval()


def vit():
    torch.manual_seed(0)
    config = transformers.ViTConfig(image_size=8, patch_size=4, id2label=NAMES, initializer_range=0.5, **SIZES)
    processor = transformers.ViTImageProcessor(size={"height": 8, "width": 8})
    return transformers.ViTForImageClassification(config).eval(), processor


def saved(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return str(folder)


def texts(n_rows, seed=0):
    """Return texts that are all different, and of many lengths."""
    random = np.random.default_rng(seed)
    made = (" ".join(random.choice(WORDS, random.integers(2, 14))) for _ in range(2 * n_rows))
    return list(dict.fromkeys(made))[:n_rows]


def pictures(n_rows):
    random = np.random.default_rng(0)
    return [Image.fromarray(random.integers(0, 256, (10, 12, 3), np.uint8)) for _ in range(n_rows)]


def own_logits(model, texts):
    """Return the logits that the model gives each text alone, without padding."""
    tokenize = tokenizer()
    with torch.no_grad():
        return torch.cat([model(**tokenize(text, return_tensors="pt")).logits for text in texts]).numpy()


def labels_for(logits, names=("positive", "negative")):
    """Return labels that follow the logits, except that every fifth is flipped."""
    margins = logits[:, 1] - logits[:, 0]
    is_flipped = np.arange(len(logits)) % 5 == 0
    is_second_class = (margins > np.median(margins)) ^ is_flipped
    return np.array(names)[is_second_class.astype(int)].tolist()
