"""Hugging Face's DistilBERT for SST-2, and the sentences of the Stanford Sentiment Treebank (Socher et al. 2013)."""

import numpy as np

from benchmarks.public.workspace import Workspace

# The repository, the file and its lines of header. GLUE's own test file has no labels.
_FILES = {
    "holdout": ("clairett/pytorch-sentiment-classification", "data/SST2/test.tsv", 0),
    "test": ("TaoCesc/binary_cls", "data/SST-2/dev.tsv", 1),
}


def network(workspace: Workspace) -> str:
    return "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def data(workspace: Workspace, split: str) -> tuple[list[str], np.ndarray]:
    repository, path, n_header_lines = _FILES[split]
    lines = workspace.source(repository, path).read_text(encoding="utf-8").splitlines()
    rows = [line.split("\t") for line in lines[n_header_lines:]]
    return [text.strip() for text, _ in rows], np.array([int(label) for _, label in rows])
