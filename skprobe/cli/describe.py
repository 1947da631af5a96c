"""The facts of a cache or a calibrator, as plain values and as text."""

import json
import math
import textwrap
from pathlib import Path
from typing import Any

import numpy as np

from skprobe.activations import Activations
from skprobe.calibrators.catalogue import method_name
from skprobe.calibrators.class_prior import resolve_prior
from skprobe.calibrators.pipelines import class_names, last_step, listed, policy_of, steps_of
from skprobe.common.arrays import row_chunks
from skprobe.common.text_table import text_table
from skprobe.decisions.guarantees import shortfalls
from skprobe.messages import counted, escaped, listing, size_text
from skprobe.schema import Schema
from skprobe.storage.cache.layout import STRIPE
from skprobe.storage.cache.reader import CacheStore, left_out
from skprobe.terminal.progress import progress_bar

_SLOW_BYTES = 2**28


def describe_cache(path: Path) -> dict[str, Any]:
    """Reads every row, which verifies every checksum."""
    store = CacheStore(path)
    parts = store.parts()
    n_bytes = sum(file.stat().st_size for file in {store.path, *(part.path for part in parts)})
    keys = list(parts[0].header["datasets"])
    right = 0
    with progress_bar("Verifying", store.n_rows, shown=n_bytes > _SLOW_BYTES) as advance:
        for stripes in row_chunks(-(-store.n_rows // STRIPE), STRIPE * n_bytes // max(store.n_rows, 1), 2**25):
            rows = slice(stripes.start * STRIPE, min(stripes.stop * STRIPE, store.n_rows))
            values = {key: store.dataset(key, rows) for key in keys}
            if "labels" in values:
                right += int((np.argmax(store.read(None, rows), axis=1) == values["labels"]).sum())
            advance(rows.stop - rows.start)
    return {
        "kind": "cache",
        "n_rows": store.n_rows,
        **_describe_schema(store.schema),
        "accuracy": right / store.n_rows if "labels" in keys else None,
        "left_out": left_out(Activations.from_store(store)),
        "n_bytes": n_bytes,
    }


def describe_calibrator(calibrator: Any, path: Path) -> dict[str, Any]:
    step = last_step(calibrator)
    names = class_names(calibrator)
    facts: dict[str, Any] = {"kind": "calibrator", "method": method_name(step)}
    facts |= _describe_schema(step.schema_)
    fitted: dict[str, Any] = {"n_classes": len(names), "class_names": None if names == [*range(len(names))] else names}
    if hasattr(step, "temperature_"):
        fitted["temperature"] = float(step.temperature_) if math.isfinite(step.temperature_) else None
    if hasattr(step, "probe_names_"):
        fitted["weights"] = dict(zip([*step.probe_names_, "(logits)"], step.weights_.tolist(), strict=False))
        fitted["class_prior"] = _wanted_frequencies(step)
        kinds = steps_of(calibrator)[:-1] or listed(step.probes_)
        fitted["remembered_rows"] = max(
            (kind.remembered_rows() for kind in kinds if hasattr(kind, "inputs_")), default=0
        )
        fitted["keep_top"] = bool(step.keep_top)
    if (policy := policy_of(calibrator)) is not None:
        fitted["policy"] = _describe_policy(policy)
    return facts | fitted | {"n_bytes": path.stat().st_size}


def _describe_policy(policy: Any) -> dict[str, Any]:
    shares = {name: getattr(policy, name) for name in ("coverage", "max_error", "confidence")}
    return {name: None if share is None else float(share) for name, share in shares.items()} | {
        "by_class": bool(policy.by_class),
        "set_score": policy.set_score,
        "n_threshold_rows": policy.n_threshold_rows_,
        "accepted_share": policy.accepted_share_,
        "mean_set_size": policy.mean_set_size_,
        "guarantees": policy.guarantees_,
        "shortfalls": shortfalls(policy),
    }


def _policy_lines(facts: dict[str, Any]) -> list[str]:
    rows = [("thresholds", f"from {counted(facts['n_threshold_rows'])} that the calibrator never saw")]
    if facts["accepted_share"] is not None:
        rows.append(("accepted", f"{facts['accepted_share']:.1%} of them"))
    if facts["mean_set_size"] is not None:
        rows.append(("mean set size", f"{facts['mean_set_size']:.2f}"))
    sentences = textwrap.wrap(" ".join(facts["guarantees"] + facts["shortfalls"]), 100)
    return ["", *text_table(rows, "<<", least=[14], gap=" "), *([""] if sentences else []), *sentences]


def _wanted_frequencies(calibrator: Any) -> list[float] | None:
    """In the network's order."""
    if calibrator.class_prior is None:
        return None
    return resolve_prior(calibrator.class_prior, calibrator.column_labels_, calibrator.schema_.class_names).tolist()


def as_text(path: Path, facts: dict[str, Any]) -> str:
    names = facts["class_names"]
    lines = {
        "method": facts.get("method"),
        "rows": f"{facts['n_rows']:,}" if "n_rows" in facts else None,
        "classes": f"{facts['n_classes']:,}" + (f": {listing(names)}" if names else ""),
        "kept classes": facts["keep_classes"] and ",".join(map(str, facts["keep_classes"])),
        "model": facts["model"],
        "fingerprint": facts["fingerprint"],
        "preprocessing": facts["preprocessing_text"],
        "augment": facts["augment"],
        "MC dropout": facts["mc_dropout"] and json.dumps(facts["mc_dropout"]),
        "temperature": facts.get("temperature") and f"{facts['temperature']:.4g}",
        "class prior": facts.get("class_prior") and listing(round(share, 4) for share in facts["class_prior"]),
        "predictions": facts.get("keep_top") and "always the network's",
        "your rows": facts.get("remembered_rows")
        and f"it holds projections of {facts['remembered_rows']:,}, with their labels",
        "left out": facts.get("left_out") and f"{len(facts['left_out']):,}: {listing(facts['left_out'])}",
        "size": size_text(facts["n_bytes"]),
    }
    if facts["kind"] == "cache":
        lines["accuracy"] = "unknown: no labels" if facts["accuracy"] is None else f"{facts['accuracy']:.4f}"
        lines["checksums"] = "all verified"
        lines["blocks"] = None if facts["blocks"] else "none"
        table = [("block", "features"), *((name, f"{size:,}") for name, size in facts["blocks"].items())]
    else:
        table = [("probe", "weight"), *((name, f"{weight:.4g}") for name, weight in facts.get("weights", {}).items())]
    text = text_table([(name, str(value)) for name, value in lines.items() if value], "<<", least=[14], gap=" ")
    if len(table) > 1:
        text += ["", *text_table(table, "<>", least=[14, 9], gap=" ")]
    if "policy" in facts:
        text += _policy_lines(facts["policy"])
    return f"{escaped(path)}: a {facts['kind']}\n" + textwrap.indent("\n".join(text), "  ")


def _describe_schema(schema: Schema) -> dict[str, Any]:
    provenance = schema.provenance
    return {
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
