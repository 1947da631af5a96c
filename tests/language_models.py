"""Tiny random transformers of many families, and a tokenizer for them."""

import pytest
import torch

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

SPECIAL = ["<s>", "<pad>", "</s>", "<unk>", "<user>", "<bot>"]
TEXTS = [
    "a good film",
    "bad",
    "the plot is dull and the film is far too long and not good",
    "a joy",
    "not a bad plot",
    "good good good and far from dull",
]
PROMPT = "Review: {text}\nSentiment:"
ANSWERS = ["negative", "positive"]
CHAT = "{% for m in messages %}<user>{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}<bot>\n\n{% endif %}"

_COMMON = {"vocab_size": 400, "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
_USUAL = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 24,
    "max_position_embeddings": 64,
    "initializer_range": 0.3,
}
_GROUPED = {**_USUAL, "num_key_value_heads": 1, "head_dim": 8}
_SIZES = {
    "modernbert": {**_USUAL, "cls_token_id": 0, "sep_token_id": 2},
    "longformer": {**_USUAL, "attention_window": 8},
    "xlnet": {"d_model": 16, "n_layer": 2, "n_head": 2, "d_inner": 24, "d_head": 8, "initializer_range": 0.3},
    "funnel": {"d_model": 16, "block_sizes": [1, 1], "n_head": 2, "d_head": 8, "d_inner": 24}
    | {"architectures": ["FunnelBaseModel"], "pad_token_id": None},
    "gpt2": {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 64, "initializer_range": 0.3},
    "llama": _GROUPED,
    "qwen2": _GROUPED,
    "gemma2": {**_GROUPED, "final_logit_softcapping": 2.0},
    "opt": {**_USUAL, "ffn_dim": 24, "word_embed_proj_dim": 8, "init_std": 0.3},
    "t5": {"d_model": 16, "num_layers": 2, "num_heads": 2, "d_kv": 8, "d_ff": 24, "decoder_start_token_id": 1},
    "bart": {"d_model": 16, "max_position_embeddings": 64, "init_std": 0.3}
    | {f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads")}
    | {"encoder_ffn_dim": 24, "decoder_ffn_dim": 24},
}


def tiny_model(kind, head, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **(_COMMON | _SIZES.get(kind, _USUAL) | options))
    return getattr(transformers, f"AutoModelFor{head}").from_config(config).eval()


def language_model(kind="llama", **options):
    return tiny_model(kind, "Seq2SeqLM" if kind in ("t5", "bart") else "CausalLM", **options)


def classifier(kind, **options):
    return tiny_model(kind, "SequenceClassification", **options)


def tiny_tokenizer(form="<s> $A </s>", pad_token="<pad>"):
    """Return a byte-level tokenizer like GPT-2's, in which a space before a word makes it another token."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=400, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator([*TEXTS, "Review Sentiment negative positive A B", *ANSWERS], trainer)
    core.post_processor = tokenizers.processors.TemplateProcessing(form, special_tokens=[("<s>", 0), ("</s>", 2)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token=pad_token
    )
    tokenizer.chat_template = CHAT
    return tokenizer


def saved(folder, model):
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)
