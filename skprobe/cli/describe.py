"""Describe a cache or a calibrator: as the plain values that --json prints, and as text."""

import itertools
import json
import math
import textwrap
from dataclasses import replace
from pathlib import Path

import numpy as np
from sklearn.base import BaseEstimator

from skprobe.activations import Activations
from skprobe.calibrators.catalogue import method_name
from skprobe.calibrators.class_prior import resolve_prior
from skprobe.calibrators.pipelines import class_names, last_step, listed, network_order, policy_of, steps_of, unknown_of
from skprobe.common.arrays import row_chunks
from skprobe.common.text_table import text_table
from skprobe.decisions.policy import DecisionPolicy
from skprobe.labels.order import Label
from skprobe.labels.unknown import NO_CLASS
from skprobe.messages import counted, escaped, listing, size_text
from skprobe.provenance import JSON
from skprobe.reading import NAME_WIDTH, Reading, block_lines, count_groups, reading_rows
from skprobe.rows.traits import row_traits
from skprobe.schema import Schema
from skprobe.storage.cache.layout import STRIPE
from skprobe.storage.cache.reader import CacheStore, left_out
from skprobe.tasks import ROW_OF, Task
from skprobe.terminal.progress import progress_bar

_PROGRESS_BAR_BYTES = 2**28  # A smaller cache is verified too quickly to need a progress bar.
_CHUNK_BYTES = 2**25
_ACCURACY_NAMES = {"responses": "share right", "multilabel": "label accuracy"}


def describe_cache(path: Path) -> JSON:
    """Return the facts of a cache. Every row is read, so every checksum is verified."""
    store = CacheStore(path)
    files = {store.path, *(part.path for part in store.parts())}
    n_bytes = sum(file.stat().st_size for file in files)
    accuracy = _verify(store, n_bytes)
    return {
        "kind": "cache",
        "n_rows": store.n_rows,
        **_describe_schema(store.schema),
        **_describe_reading(store.schema, count_groups(store.column("groups", slice(None)))),
        "accuracy": accuracy,
        "left_out": left_out(Activations.from_store(store)),
        "n_bytes": n_bytes,
    }


def _verify(store: CacheStore, n_bytes: int) -> float | None:
    """Read the whole cache, and return the network's accuracy on the rows that have a class, or None if none has.

    With many labels a row, each known label counts. Responses have no prediction, so it is the share that is right.
    """
    predicts_class = row_traits(store.schema.task).predicts_class
    datasets = list(store.parts()[0].header["datasets"])
    n_stripes = math.ceil(store.n_rows / STRIPE)
    stripe_bytes = STRIPE * n_bytes // max(store.n_rows, 1)
    n_right = 0
    n_known = 0
    with progress_bar("Verifying", store.n_rows, shown=n_bytes > _PROGRESS_BAR_BYTES) as advance:
        for stripes in row_chunks(n_stripes, stripe_bytes, _CHUNK_BYTES):
            rows = slice(stripes.start * STRIPE, min(stripes.stop * STRIPE, store.n_rows))
            values = {name: store.dataset(name, rows) for name in datasets}
            labels = values.get("labels")
            if labels is not None:
                logits = store.read(None, rows)
                predictions = logits > 0 if labels.ndim == 2 else np.argmax(logits, axis=1)
                n_right += int(np.count_nonzero(labels == (predictions if predicts_class else 1)))
                n_known += int(np.count_nonzero(labels != NO_CLASS))
            advance(rows.stop - rows.start)
    return n_right / n_known if n_known else None


def describe_calibrator(calibrator: BaseEstimator, path: Path) -> JSON:
    """Return the facts of a fitted calibrator, Pipeline or policy that is saved at `path`."""
    step = last_step(calibrator)
    names = class_names(calibrator)
    are_column_numbers = names == list(range(len(names)))
    facts: JSON = {"kind": "calibrator", "method": method_name(step), **_describe_schema(step.schema_)}
    facts["n_classes"] = len(names)
    facts["class_names"] = None if are_column_numbers else names
    facts |= _describe_reading(_with_class_names(step.schema_, facts["class_names"]))
    if hasattr(step, "temperature_"):
        facts["temperature"] = float(step.temperature_) if math.isfinite(step.temperature_) else None
    if hasattr(step, "probe_names_"):
        facts |= _describe_probe_scaling(calibrator)
    policy = policy_of(calibrator)
    if policy is not None:
        facts["task"] = policy.rules.task
        facts["policy"] = _describe_policy(policy)
    facts["n_bytes"] = path.stat().st_size
    return facts


def _describe_schema(schema: Schema) -> JSON:
    provenance = schema.provenance
    return {
        "task": schema.task,
        "n_classes": schema.n_classes,
        "class_names": schema.class_names,
        "blocks": schema.block_sizes,
        "model": provenance.model,
        "fingerprint": provenance.fingerprint,
        "preprocessing": provenance.preprocessing,
        "mc_dropout": provenance.mc_dropout,
        "preprocessing_text": provenance.preprocessing and provenance.describe_preprocessing(),
        "augment": provenance.augment,
        "keep_classes": schema.keep_classes,
    }


def _describe_reading(schema: Schema, n_groups: int | None = None) -> JSON:
    """Return what the run read, as its record and as the names and texts of the lines that show it."""
    return {
        "reading": schema.provenance.reading,
        "reading_text": [list(row) for row in reading_rows(schema, n_groups)],
        "text_pairs": schema.provenance.text_pairs,
    }


def _with_class_names(schema: Schema, names: list[Label] | None) -> Schema:
    """Return the schema with a calibrator's names for its columns, which the fit may have found for itself."""
    reading = Reading.from_provenance(schema.provenance)
    if reading is not None and names != schema.class_names:
        schema = replace(reading, class_order=None).recorded_in(schema)
    return replace(schema, class_names=names)


def _describe_probe_scaling(calibrator: BaseEstimator) -> JSON:
    step = last_step(calibrator)
    prior = None
    if getattr(step, "class_prior", None) is not None:
        prior = resolve_prior(step.class_prior, step.column_labels_, step.schema_.class_names).tolist()
    probes = steps_of(calibrator)[:-1] or listed(step.probes_)
    remembered = [kind.remembered_rows() for kind in probes if hasattr(kind, "inputs_")]
    return {
        "weights": dict(zip([*step.probe_names_, "(logits)"], step.weights_.tolist(), strict=False)),
        "class_prior": prior,
        "remembered_rows": max(remembered, default=0),
        "both_sets": hasattr(step, "fitted_on_both_sets_"),
        "keep_top": bool(getattr(step, "keep_top", False)),
    }


def _describe_policy(policy: DecisionPolicy) -> JSON:
    facts: JSON = {}
    for name in ("coverage", "max_error", "min_recall", "confidence"):
        value = getattr(policy, name)
        facts[name] = None if value is None else float(value)
    positive = None if policy.positive_columns_ is None else _names_of(policy, policy.positive_columns_)
    accept_classes = None
    if policy.accept_classes is not None:
        accept_classes = np.ravel(policy.accept_classes).tolist()
    elif policy.max_error is not None and (columns := policy.rules.acceptable_columns()) is not None:
        accept_classes = _names_of(policy, columns)
    return facts | {
        "positive": positive,
        "accept_classes": accept_classes,
        "unknown": unknown_of(policy),
        "by_class": bool(policy.by_class),
        "set_score": policy.set_score,
        "n_threshold_rows": policy.n_threshold_rows_,
        "accepted_share": policy.accepted_share_,
        "turns_away_unfamiliar": policy.rejection_ is not None,
        "flagged_share": policy.flagged_share_,
        "mean_set_size": policy.mean_set_size_,
        "guarantees": policy.guarantees_,
        "shortfalls": policy.shortfalls_,
    }


def _names_of(policy: DecisionPolicy, columns: np.ndarray) -> list[Label]:
    """Return the names of the classes with these indices in `classes_`, in the network's order."""
    return list(itertools.compress(class_names(policy), np.isin(network_order(policy), columns)))


def as_text(path: Path, facts: JSON, *, with_reading: bool = True) -> str:
    """Write the facts of a cache or a calibrator for a terminal. A run that has said what it read may omit that."""
    lines = _name_value_lines(_summary(facts))
    if with_reading:
        lines += ["", *block_lines(facts["reading_text"])]
    if facts["kind"] == "cache":
        header = ("block", "features")
        rows = [(name, f"{size:,}") for name, size in facts["blocks"].items()]
    else:
        header = ("probe", "weight")
        rows = [(name, f"{weight:.4g}") for name, weight in facts.get("weights", {}).items()]
    if rows:
        lines += ["", *text_table([header, *rows], "<>", least=[NAME_WIDTH, 9], gap=" ")]
    if "policy" in facts:
        lines += _policy_lines(facts["policy"], facts["task"])
    return f"{escaped(path)}: a {facts['kind']}\n" + textwrap.indent("\n".join(lines), "  ")


def _summary(facts: JSON) -> dict[str, str | None]:
    """Return the text of each line of the summary. Lines whose text is None are not printed."""
    lines = {"method": facts.get("method")}
    if facts.get("both_sets"):
        lines["probes"] = "learned from both the training set and the hold-out set"
    if facts["task"] != "classes":
        lines["task"] = f"{facts['task']}: each row is {ROW_OF[facts['task']]}"
    if "n_rows" in facts:
        lines["rows"] = f"{facts['n_rows']:,}"
    if facts["keep_classes"]:
        lines["kept classes"] = ",".join(map(str, facts["keep_classes"]))
    lines["model"] = facts["model"]
    lines["fingerprint"] = facts["fingerprint"]
    lines["augment"] = facts["augment"]
    if facts["mc_dropout"]:
        lines["MC dropout"] = json.dumps(facts["mc_dropout"])
    if facts.get("temperature"):
        lines["temperature"] = f"{facts['temperature']:.4g}"
    if facts.get("class_prior"):
        lines["class prior"] = listing(round(frequency, 4) for frequency in facts["class_prior"])
    if facts.get("keep_top"):
        lines["predictions"] = "always the network's"
    if facts.get("remembered_rows"):
        lines["your rows"] = f"the file holds projections of {facts['remembered_rows']:,}, with their labels"
    if facts.get("left_out"):
        lines["unreadable"] = f"{len(facts['left_out']):,} left out: {listing(facts['left_out'])}"
    lines["size"] = size_text(facts["n_bytes"])
    if facts["kind"] == "cache":
        lines[_ACCURACY_NAMES.get(facts["task"], "accuracy")] = (
            "unknown: no labels" if facts["accuracy"] is None else f"{facts['accuracy']:.4f}"
        )
        lines["checksums"] = "all verified"
        if not facts["blocks"]:
            lines["blocks"] = "none"
    return lines


def _policy_lines(facts: JSON, task: Task) -> list[str]:
    traits = row_traits(task)
    inputs = counted(facts["n_threshold_rows"], traits.input or traits.row)
    decided = "them"
    if traits.input is not None:
        inputs += " or groups"
        decided = f"their {traits.rows}"
    elif task == "multilabel":
        decided = "all pairs of a row and a label"
    summary: dict[str, str | None] = {"thresholds": f"from {inputs} that the calibrator never saw"}
    if facts["accepted_share"] is not None:
        summary["accepted"] = f"{facts['accepted_share']:.1%} of them"
    if facts["turns_away_unfamiliar"]:
        summary["never accepted"] = "rows that look unfamiliar, however confident their prediction is"
    if facts["flagged_share"] is not None:
        summary["flagged"] = f"{facts['flagged_share']:.1%} of {decided}"
    if facts["mean_set_size"] is not None:
        summary["mean set size"] = f"{facts['mean_set_size']:.2f}"
    lines = ["", *_name_value_lines(summary)]
    sentences = facts["guarantees"] + facts["shortfalls"]
    if sentences:
        lines.append("")
    for sentence in sentences:
        lines += textwrap.wrap(sentence, 100)
    return lines


def _name_value_lines(values: dict[str, str | None]) -> list[str]:
    rows = [(name, value) for name, value in values.items() if value]
    return text_table(rows, "<<", least=[NAME_WIDTH], gap=" ")
