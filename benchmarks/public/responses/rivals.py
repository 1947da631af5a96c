"""The rivals for judging a response: likelihood scores, a probe on one layer, and agreement among sampled answers."""

import json
import time
import warnings

import numpy as np
import torch
from scipy.special import log_expit
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from benchmarks.public.responses.runs import MAX_TOKENS, PROMPT, Split
from extract.references import matches_reference
from skprobe.terminal.progress import say

_N_SAMPLES = 5
_N_SAMPLED_ROWS = 200  # Sampling is slow, so agreement is measured on the first test rows alone.
_QUESTIONS_PER_BATCH = 20


def likelihood_scores(split: Split) -> dict[str, np.ndarray]:
    """Return the usual scores from the probabilities of a response's tokens. Each is higher for a likelier one."""
    # `response_statistics` sets the order of the columns. Minus a negative log-probability is a log-probability.
    mean, least, first, end, entropy = -split.X.block("statistics")[:, [0, 2, 4, 6, 1]].T
    total = log_expit(split.X.stored(None)[:, 1])
    return {
        "log-probability": total,
        "log-probability without the end": total - end,
        "mean log-probability": mean,
        "least likely token": least,
        "first token": first,
        "mean entropy": entropy,
    }


def with_platt(holdout_scores: np.ndarray, y: np.ndarray, test_scores: np.ndarray) -> np.ndarray:
    """Return the test rows' probabilities, by Platt scaling of one score."""
    return LogisticRegression(C=1e6).fit(holdout_scores[:, None], y).predict_proba(test_scores[:, None])[:, 1]


def one_layer_probe(model: PreTrainedModel, layer: int, holdout: Split, n_rows: int, test: Split) -> np.ndarray:
    """Return the probabilities of SAPLMA (Azaria and Mitchell 2023), with the network that TruthTorchLM gives it.

    It reads one layer at the response's last token. TruthTorchLM takes the last layer after the model's final norm,
    and any other layer gets that norm here too.
    """
    with torch.no_grad():
        blocks = [torch.from_numpy(split.X.block(f"layers.{layer}.last")) for split in (holdout, test)]
        holdout_features, test_features = (model.get_decoder().norm(block).numpy() for block in blocks)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        probe = MLPClassifier((256, 128, 64), random_state=0).fit(holdout_features[:n_rows], holdout.y[:n_rows])
    return probe.predict_proba(test_features)[:, 1].astype(np.float64)


@torch.no_grad()
def _samples(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, questions: list[str]) -> list[list[str]]:
    """Sample answers to each question at temperature 1. The prompt is read once, and a finished answer is dropped."""
    prompts = tokenizer([PROMPT.format(question=text) for text in questions], padding=True, return_tensors="pt")
    mask = prompts["attention_mask"]
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    result = model(prompts["input_ids"], mask, positions, use_cache=True, logits_to_keep=1)
    cache = result.past_key_values
    cache.batch_repeat_interleave(_N_SAMPLES)
    mask = mask.repeat_interleave(_N_SAMPLES, dim=0)
    logits = result.logits[:, -1].repeat_interleave(_N_SAMPLES, dim=0)

    written: list[list[int]] = [[] for _ in mask]
    unfinished = torch.arange(len(mask))
    for step in range(1, MAX_TOKENS + 1):
        tokens = torch.multinomial(logits.softmax(dim=1), 1)
        goes_on = []
        for sample, token in zip(unfinished.tolist(), tokens[:, 0].tolist(), strict=True):
            written[sample].append(token)
            goes_on.append(token != tokenizer.eos_token_id and "\n" not in tokenizer.decode([token]))
        kept = torch.tensor(goes_on).nonzero()[:, 0]
        if step == MAX_TOKENS or len(kept) == 0:
            break
        unfinished = unfinished[kept]
        cache.batch_select_indices(kept)
        mask = torch.nn.functional.pad(mask[kept], (0, 1), value=1)
        logits = model(tokens[kept], mask, mask.sum(1, keepdim=True) - 1, past_key_values=cache).logits[:, -1]
    texts = [text.partition("\n")[0].strip() for text in tokenizer.batch_decode(written, skip_special_tokens=True)]
    return [texts[start : start + _N_SAMPLES] for start in range(0, len(texts), _N_SAMPLES)]


def agreement(model: PreTrainedModel, test: Split) -> tuple[np.ndarray, float]:
    """Return the share of samples that agree with each of the first test responses, and the seconds for each."""
    questions = [row["question"] for row in test.table[:_N_SAMPLED_ROWS]]
    path = test.cache.with_suffix(".samples.json")
    if not path.exists():
        say(f"Making {path}")
        tokenizer = AutoTokenizer.from_pretrained(model.name_or_path, padding_side="left")
        torch.manual_seed(0)
        started = time.process_time()
        by_length = sorted(questions, key=len)
        samples: dict[str, list[str]] = {}
        for start in range(0, len(questions), _QUESTIONS_PER_BATCH):
            batch = by_length[start : start + _QUESTIONS_PER_BATCH]
            samples.update(zip(batch, _samples(model, tokenizer, batch), strict=True))
        path.write_text(json.dumps({"samples": samples, "seconds": time.process_time() - started}))
    kept = json.loads(path.read_text())
    responses = [row["response"] for row in test.table] if test.X.responses is None else test.X.responses.tolist()
    shares = []
    for question, response in zip(questions, responses, strict=False):
        samples = kept["samples"][question]
        shares.append(np.mean([matches_reference(s, response) or matches_reference(response, s) for s in samples]))
    return np.array(shares), kept["seconds"] / len(questions)
