"""The commands on a policy for responses, tokens, pixels and many labels."""

import json

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from torch import nn

import skprobe
from extract import extract_activations
from skprobe.cli.policy_flags import resolve_class_flags
from tests.decisions.dependent import label_sets, positions, responses

pytestmark = pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")


def words(result):
    return " ".join(result.stdout.split())


def test_pixels_from_extraction_to_a_check(run):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Tanh(), nn.Conv2d(4, 2, 1)).eval()
    for name in ("holdout", "new"):
        images = torch.randn(80, 3, 6, 6) + torch.randn(80, 3, 1, 1)
        masks = (images[:, 0] + 0.3 * torch.randn(80, 6, 6) > 0).long()
        extract_activations(model, (images, masks), task="pixels", positions=12, out=f"{name}.h5")
    run("fit holdout.h5 --max-error 0.1 -o c.h5", error="--max-error is not available where each row is a pixel")
    printed = words(run("fit holdout.h5 --coverage 0.9 --min-recall 0.8 -o c.h5"))
    assert "from 40 images or groups that the calibrator never saw" in printed
    assert "90% of the labelled pixels in one image, as a mean over images" in printed
    result = json.loads(run("check c.h5 new.h5 --json").stdout)
    X, y = skprobe.load_cache("new.h5")
    assert result["measured"]["coverage"] == pytest.approx(
        skprobe.load("c.h5").predict_set(X)[np.arange(960), y].mean()
    )
    assert (result["task"], result["n_rows"], result["n_independent"]) == ("pixels", 960, 80)


def test_positive_takes_the_types_of_entities():
    schema = positions(5, 0)[0].schema
    policy = skprobe.DecisionPolicy(min_recall=0.9, positive="PER,B-LOC")
    resolve_class_flags(policy, schema)
    assert policy.positive == ["B-PER", "I-PER", "B-LOC"]
    resolve_class_flags(policy.set_params(positive=None), schema)
    assert policy.positive is None


def test_many_labels_from_a_cache_to_a_check(run):
    model = nn.Sequential(nn.Linear(4, 4))
    model.load_state_dict({"0.weight": torch.eye(4), "0.bias": torch.zeros(4)})
    for seed, name in enumerate(["holdout", "new"]):
        X, Y = label_sets(500, seed, missing=0.1)
        data = (torch.tensor(X.logits).float(), Y)
        extract_activations(model, data, task="multilabel", classes=X.class_names, out=f"{name}.h5")
    accuracy = np.mean(((X.logits > 0) == Y)[Y >= 0])
    assert json.loads(run("info new.h5 --json").stdout)["accuracy"] == pytest.approx(accuracy)
    run("fit holdout.h5 --coverage 0.9 -o c.h5", error="--coverage is not available")
    assert "every label at once" in words(run("fit holdout.h5 --min-recall 0.8 --by-class --positive a,d -o c.h5"))
    assert json.loads(run("info c.h5 --json").stdout)["policy"]["positive"] == ["d", "a"]
    run("predict c.h5 new.h5 -o p.npz")
    assert_array_equal(np.load("p.npz")["flag"], skprobe.load("c.h5").flag(skprobe.load_cache("new.h5")[0]))
    assert "are flagged, as a mean over rows" in words(run("check c.h5 new.h5"))
    run("check c.h5 new.h5 --save-prior prior.json", error="--save-prior is for --class-prior")
    run("fit holdout.h5 -o plain.h5")
    assert "Drift: none found" in words(run("check plain.h5 new.h5 --reference new.h5"))


def test_info_says_that_only_right_responses_are_accepted(run):
    skprobe.save(skprobe.DecisionPolicy(max_error=0.2).fit(*responses(600, 0)), "c.h5")
    assert "responses that the calibrator never saw" in words(run("info c.h5"))
    facts = json.loads(run("info c.h5 --json").stdout)
    assert (facts["task"], facts["policy"]["accept_classes"]) == ("responses", [1])
