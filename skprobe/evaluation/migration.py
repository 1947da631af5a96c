"""Migrate the pickled state of a Comparison that version 0.1 wrote."""

from typing import Any

import numpy as np


def with_later_attributes(state: dict[str, Any]) -> dict[str, Any]:
    """Return a state of version 0.1 in today's layout. What that version did not measure is left empty."""
    for name, outcome in state["_outcomes"].items():
        _update_outcome(vars(outcome), state["scores"][name])
    recommended = _advised_method(state)
    first_outcome = next(iter(state["_outcomes"].values()))
    details = {
        "by_class": _calibration_of_all_classes(*first_outcome.answers[recommended]),
        "by_group": None,
        "doubtful_labels": None,
        "recommended_probes": None,
    }
    setup = state["_setup"] | {"class_prior": None, "keep_top": False}
    return state | {"recommended": recommended, "notes": [], "_setup": setup, "_details": details}


def _update_outcome(attributes: dict[str, Any], scores: dict[str, dict[str, Any]]) -> None:
    """Give the attributes of one test set's results today's layout, in place."""
    confidence = attributes.pop("confidence")
    hits = attributes.pop("hits")
    attributes.update(
        weights=None,
        answers={method: (confidence[method], hits[method]) for method in scores},
        decisions=dict.fromkeys(scores),
        _seconds={method: figures["fit_seconds"] for method, figures in scores.items()},
    )


def _advised_method(state: dict[str, Any]) -> str:
    """Return the method that the comparison's sentence of advice tells the user to take."""
    if state["verdict"] == "better":
        return state["_setup"]["judged"]
    first_scores = next(iter(state["scores"].values()))
    for method in first_scores:
        if f" and {method} has the lowest NLL here" in state["advice"]:
            return method
    return "temperature"


def _calibration_of_all_classes(confidence: np.ndarray, hits: np.ndarray) -> dict[str, Any]:
    """Return the table of calibration by class, with one line for all classes. Version 0.1 kept no predicted class."""
    standard_error = np.sqrt(np.sum(confidence * (1 - confidence)) + 1) / len(hits)
    line = {
        "name": "all classes together",
        "n_rows": len(hits),
        "confidence": float(confidence.mean()),
        "accuracy": float(hits.mean()),
        "margin": float(1.96 * standard_error),
    }
    return {"n_in_all": 1, "least_rows": 1, "worst": [line]}
