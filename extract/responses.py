"""The steps of an extraction that are its own for responses: its options, its blocks, its check and its table."""

import copy
import itertools
import json
import math
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from extract.options import Options
from extract.sources.base import Source
from extract.sources.responses import GeneratedResponseSource, ResponseSource, generation_limit
from skprobe.activations import Activations
from skprobe.common.atomic import written_whole
from skprobe.files.tables import read_table
from skprobe.messages import listing, option
from skprobe.network.inputs import Inputs
from skprobe.network.language_models import predictions_differ
from skprobe.network.loading import LoadedModel
from skprobe.network.loading.prompts import scoring_responses
from skprobe.network.padding import rounding_of
from skprobe.network.placement import choose_device, move
from skprobe.network.plan import Plan
from skprobe.network.pooling import Pooling
from skprobe.network.scorer import ResponseScorer
from skprobe.network.tap import Tap
from skprobe.provenance import ResponsesRecord
from skprobe.tasks import ROW_OF

# A response is right or wrong, and has one score. Dropout's masks would depend on the length of its prompt.
_REFUSED_OPTIONS = ("classes", "keep_classes", "unknown", "output", "mc_dropout")
_CHECKED_TOKENS = 32  # The check reads at most this many tokens of a prompt, and as many of its response.


def with_responses(model: LoadedModel, prompt: str, options: Options) -> LoadedModel:
    """Return the language model as a scorer of responses. If it is to write them too, it is put on its device now."""
    if options.earlier is not None and options.earlier.schema.task != "responses":
        raise ValueError(
            f"Each row of {option('like')} is {ROW_OF[options.earlier.schema.task]}, and not a response. Drop it."
        )
    refused = [name for name in _REFUSED_OPTIONS if getattr(options, name) is not None]
    if options.answers:
        refused.append("answers")
    if refused:
        raise ValueError(f"{option(refused[0])} is not for responses, which are only right or wrong. Drop it.")
    scorer = scoring_responses(model, prompt, bool(options.chat))
    if generation_limit(options) is not None:
        move(scorer.module, choose_device(scorer.module, options.device))
    return scorer


def record_responses(source: Source) -> ResponsesRecord | None:
    """Return where a source's responses come from, or None if it has none or has them as tokens."""
    return source.record if isinstance(source, ResponseSource) else None


def response_plan(scorer: ResponseScorer, blocks: str | Sequence[str]) -> Plan:
    """Return the plan that reads the scorer's default blocks, or else those whose names match a pattern."""
    names = scorer.default_blocks
    if blocks != "auto":
        patterns = [blocks] if isinstance(blocks, str) else blocks
        for pattern in patterns:
            if not any(fnmatchcase(name, pattern) for name in scorer.block_names):
                raise ValueError(
                    f"No block of a response matches {pattern!r}. The blocks are {listing(scorer.block_names[-4:])}, "
                    "and the same for each layer from 1. In a pattern, * stands for anything."
                )
        names = [name for name in scorer.block_names if any(fnmatchcase(name, pattern) for pattern in patterns)]
    return Plan([Tap(name, Pooling()) for name in names], [() for _ in names], "logits", None)


@torch.no_grad()
def check_log_probability(scorer: ResponseScorer, inputs: Inputs) -> None:
    """Refuse a model unless the scorer gives a row the log-probability that the model's whole logits give it.

    The row is that of `inputs` with the longest response. It is scored in two chunks, so that both ways run.
    """
    row = int(inputs.kwargs["response_mask"].sum(1).argmax())
    tokens = inputs.kwargs["input_ids"][row]
    is_response = inputs.kwargs["response_mask"][row] != 0
    prompt = tokens[(inputs.kwargs["attention_mask"][row] != 0) & ~is_response][-_CHECKED_TOKENS:]
    response = tokens[is_response][:_CHECKED_TOKENS]
    _check_is_causal(scorer, prompt, response)

    in_chunks = copy.copy(scorer)
    in_chunks.tokens_per_chunk = math.ceil(len(response) / 2)
    whole = torch.cat([prompt, response])[None]
    response_mask = torch.cat([torch.zeros_like(prompt), torch.ones_like(response)])[None]
    found = float(functional.logsigmoid(in_chunks(whole, torch.ones_like(whole), response_mask)))
    predicting = _own_logits(scorer, prompt, response)
    expected = -float(functional.cross_entropy(predicting, response.to(predicting.device), reduction="sum"))
    if abs(found - expected) > rounding_of(scorer) * max(abs(expected), len(response)):
        raise ValueError(
            f"A response has the log-probability {expected:.4g} by the model's own logits, but {found:.4g} when only "
            f"its tokens go through the output layer. So a {type(scorer.lm).__name__} cannot score responses. Use "
            f"another model, with the responses as {option('response_column')}."
        )


def _check_is_causal(scorer: ResponseScorer, prompt: Tensor, response: Tensor) -> None:
    """Refuse a model whose prediction of a response's first token changes with the response, as BERT's does."""
    other = prompt[:1].expand_as(response)
    first, second = (_own_logits(scorer, prompt, tokens)[0] for tokens in (response, other))
    if predictions_differ(scorer.lm, first, second):
        raise ValueError(
            f"This {type(scorer.lm).__name__} sees the tokens that it is to predict, as a masked language model does. "
            "So it gives no probability of a response. Use a causal or an encoder-decoder language model."
        )


def _own_logits(scorer: ResponseScorer, prompt: Tensor, response: Tensor) -> Tensor:
    """Return the logits that predict each token of a response, from a plain call of the language model."""
    arguments = {"input_ids": torch.cat([prompt, response])[None]}
    if scorer.decoder_start:
        decoded = torch.cat([response.new_tensor(scorer.decoder_start), response])
        arguments = {"input_ids": prompt[None], "decoder_input_ids": decoded[None]}
    mask = torch.ones_like(arguments["input_ids"])
    logits = scorer.lm(**arguments, attention_mask=mask, use_cache=False, return_dict=True).logits
    return logits[0, -len(response) - 1 : -1].float()


def write_responses(source: Source, X: Activations, y: np.ndarray | None, cache: Path) -> Path | None:
    """Write generated responses to a table beside their cache, and return its path. Return None if they were given.

    It is JSON Lines, which keeps every text exactly. A table that is there may hold people's labels, so it is never
    replaced. If it has other responses, the new one gets a number.
    """
    if not isinstance(source, GeneratedResponseSource) or X.responses is None:
        return None
    responses = X.responses.tolist()
    column = "response"
    while column in source.prompt(0):
        column = f"generated_{column}"
    for number in itertools.count(1):
        path = cache.with_name(f"{cache.stem}.responses{number if number > 1 else ''}.jsonl")
        if not path.exists():
            break
        if _column_of(path, column) == responses:
            return path
    with written_whole(path) as temporary, temporary.open("w", encoding="utf-8", errors="backslashreplace") as file:
        for row in _table_rows(source, column, responses, y):
            file.write(json.dumps(row, ensure_ascii=False) + "\n")
    return path


def _table_rows(
    source: ResponseSource, column: str, responses: list[str], y: np.ndarray | None
) -> Iterator[dict[str, object]]:
    """Yield each row of the table. Its columns have the usual names, so that reading it back needs few options."""
    has_own_groups = source.used["groups"] != ResponseSource.PROMPT_GROUPS
    for row, response in enumerate(responses):
        cells: dict[str, object] = {**source.prompt(row), column: response}
        if source.references is not None:
            cells.setdefault("reference", source.references[row])
        if source.row_ids is not None:
            cells.setdefault("id", str(source.row_ids[row]))
        if has_own_groups and source.groups is not None:
            cells.setdefault("group", str(source.groups[row]))
        cells.setdefault("correct", None if y is None else int(y[row]))
        yield cells


def _column_of(path: Path, name: str) -> list[str] | None:
    """Return a column of a table, or None if the file is no longer a table with that column."""
    try:
        table = read_table(path)
        index = table.header.index(name)
        return table.columns([index])[1][index]
    except (ValueError, OSError):
        return None
