"""The rules that decide which class each column stands for, and the search for permuted labels."""

from dataclasses import replace

import numpy as np
import pytest

from skprobe.labels.model_names import ModelNames
from skprobe.labels.order import ClassOrder, Evidence, OrderSource, find_class_order
from skprobe.labels.permutations import clear_permutation, commonest_predictions, permuted_classes
from skprobe.labels.targets import class_order_of
from skprobe.messages import CalibrationWarning

# Each field of the evidence, from the most trustworthy to the least.
FIELDS = {
    "option": OrderSource.OPTION,
    "earlier_rows": OrderSource.EARLIER_ROWS,
    "factory": OrderSource.FACTORY,
    "checkpoint": OrderSource.CHECKPOINT,
    "model_config": OrderSource.MODEL_CONFIG,
    "column_names": OrderSource.COLUMN_NAMES,
    "dataset": OrderSource.DATASET,
    "labels": OrderSource.SORTED_LABELS,
}


@pytest.mark.filterwarnings("ignore:The checkpoint records")
def test_each_rule_outranks_all_later_ones_and_says_that_it_decided():
    evidence = Evidence(2)
    assert find_class_order(evidence) == ClassOrder(None, OrderSource.COLUMN_NUMBERS)
    for field, source in reversed(FIELDS.items()):
        names = [f"{field} a", f"{field} b"]
        is_of_model = field in ("factory", "checkpoint", "model_config")
        evidence = replace(evidence, **{field: ModelNames(names) if is_of_model else names})
        assert find_class_order(evidence) == ClassOrder(names, source)


@pytest.mark.parametrize(
    ("evidence", "source", "cause"),
    [
        (Evidence(3), OrderSource.COLUMN_NUMBERS, "but the model has 3"),
        (Evidence(2, option=["cat", "owl"]), OrderSource.OPTION, "Those that you gave are used"),
        (Evidence(2, labels=["b", "a"], names_in_data=["b", "a"]), OrderSource.SORTED_LABELS, "no label is among"),
    ],
)
def test_the_user_hears_why_a_checkpoint_did_not_name_the_classes(evidence, source, cause):
    with pytest.warns(CalibrationWarning, match=cause):
        assert find_class_order(replace(evidence, checkpoint=ModelNames(["owl", "cat"]))).source is source


@pytest.mark.parametrize("field", ["factory", "model_config"])
def test_renaming_the_outputs_that_a_model_names_gets_a_warning(field):
    evidence = Evidence(2, **{field: ModelNames(["ENTAILMENT", "neutral"], [["yes"], []])})
    for same in (["entailment", "Neutral"], ["yes", "neutral"]):
        assert find_class_order(replace(evidence, option=same)).names == same
    for other in (["sports", "tech"], ["neutral", "entailment"]):
        with pytest.warns(CalibrationWarning, match="calls its outputs 'ENTAILMENT', 'neutral'.*renames them"):
            assert find_class_order(replace(evidence, option=other)).names == other


def test_an_estimator_knows_where_its_order_came_from():
    y = np.array(["owl", "Cat"])
    assert class_order_of(y, 2) == ClassOrder(["Cat", "owl"], OrderSource.SORTED_LABELS)
    assert class_order_of(y, 2, ["owl", "Cat"]).source is OrderSource.EARLIER_ROWS
    assert class_order_of(y, 2, ["owl", "Cat"], ["Cat", "owl"]).source is OrderSource.OPTION
    assert class_order_of(np.array([1, 0]), 2, ["owl", "Cat"]).source is OrderSource.COLUMN_NUMBERS


def test_permuted_labels_are_found():
    classes = np.arange(90) % 3
    swapped = np.array([0, 2, 1])[classes]
    assert clear_permutation(classes, swapped) == {1: 2, 2: 1}
    assert clear_permutation(classes, classes) == clear_permutation(classes[:6], swapped[:6]) == {}
    assert permuted_classes(classes, classes + 1) == {}
    assert permuted_classes(classes, classes + 1, closed=False) == {0: 1, 1: 2, 2: 3}
    assert permuted_classes(classes, classes.clip(1), closed=False) == {}


def test_of_tied_predictions_the_first_wins():
    assert commonest_predictions(np.array([1, 0, 0, 1, 1]), np.array([0, 2, 1, 1, 1])) == {1: 1, 0: 2}
