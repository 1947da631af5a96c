import csv
import json
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import skprobe
from skprobe.calibrators.catalogue import METHODS, NEED_BLOCKS, make_calibrator
from skprobe.files.predictions import spreadsheet_text
from tests.synthetic import images


@pytest.mark.parametrize("method", [method for method in METHODS if method not in NEED_BLOCKS])
def test_every_baseline_predicts_as_in_the_library(run, scores, method):
    assert method in run(f"fit scores.npz --logits --method {method} -o c.h5").stdout
    run("predict c.h5 scores.npz --logits -o p.npz")
    expected, found = make_calibrator(method).fit(*scores).predict_proba(scores[0]), np.load("p.npz")
    np.testing.assert_allclose(found["probabilities"], expected)
    np.testing.assert_array_equal(found["confidence"], found["probabilities"].max(axis=1))
    np.testing.assert_array_equal(found["predicted"], expected.argmax(axis=1))
    np.testing.assert_array_equal(found["id"], np.arange(200))


@pytest.mark.slow
def test_probe_scaling_from_fit_to_export(run, caches, scores):
    run("fit @holdout.h5 --train @train.h5 --device cpu -o c.h5")
    calibrator, X = skprobe.load("c.h5"), skprobe.load_cache(caches / "new.h5")[0]
    assert list(json.loads(run("info c.h5 --json").stdout)["weights"].values()) == calibrator.weights_.tolist()
    run("predict c.h5 @new.h5 -o p.csv")
    table, expected = pd.read_csv("p.csv"), calibrator.predict_proba(X)
    assert Path("p.csv").read_bytes().startswith("\ufeffid,predicted,confidence,p_top,p_=mid,p_bäse\n".encode())
    np.testing.assert_allclose(table.iloc[:, 3:], expected)
    assert table["predicted"].tolist() == np.array(["top", "'=mid", "bäse"])[expected.argmax(axis=1)].tolist()
    run("predict c.h5 scores.npz --logits -o p.csv", error="hidden layers")

    assert "within" in run("export c.h5 @net.py:build -o net.pt2").stdout
    served = torch.export.load("net.pt2").module()(torch.as_tensor(images(150, seed=3)[0]))
    np.testing.assert_allclose(served.softmax(dim=1).detach(), expected, atol=2e-3)
    run("export c.h5 @net.py:build -o net.pt2", error="--force")


def test_predict_follows_headers_and_keeps_ids(run, scores):
    table = pd.DataFrame(scores[0], columns=["zebra", "ant", "mole"])
    table.assign(label=table.columns[scores[1]]).to_csv("holdout.csv")
    ids = ["007", "=1+1", "a,b", "plain"]
    table[["mole", "zebra", "ant"]][:4].assign(id=ids).to_csv("new.csv", index=False)
    run("fit holdout.csv --logits --method matrix -o c.h5")
    run("predict c.h5 new.csv --logits -o p.npz")
    run("predict c.h5 new.csv --logits -o p.csv")
    found = np.load("p.npz")
    np.testing.assert_allclose(found["probabilities"], skprobe.load("c.h5").predict_proba(scores[0][:4]))
    assert (found["id"].tolist(), found["classes"].tolist()) == (ids, ["zebra", "ant", "mole"])
    rows = csv.DictReader(Path("p.csv").read_text().splitlines())
    assert [row["id"] for row in rows] == ["'007", "'=1+1", "a,b", "plain"]


def test_predict_keeps_the_networks_order_for_a_calibrator_saved_from_python(run, scores):
    names = np.array(["zebra", "ant", "mole"])
    calibrator = skprobe.TemperatureCalibrator(classes=names).fit(scores[0], names[scores[1]])
    skprobe.save(calibrator, "c.h5")
    run("predict c.h5 scores.npz --logits -o p.npz")
    assert np.load("p.npz")["predicted"].tolist() == calibrator.predict(scores[0]).tolist()


def test_text_stays_text_in_a_spreadsheet():
    for text in [
        "=A1",
        "+1",
        "-1",
        "@x",
        " =x",
        "＝x",
        "'a",
        "007",
        "1-2",
        "1E5",
        "3/4",
        "MAR1",
        "TRUE",
        "1" * 16,
        "1.0",
    ]:
        assert spreadsheet_text(text) == f"'{text}"
    for text in ["0", "120", "cat", "img_01.png", "n01440764", "e1", "may", "猫"]:
        assert spreadsheet_text(text) == text
    assert spreadsheet_text('a;"b"') == '"a;""b"""'


def test_predict_memory_does_not_grow_with_the_rows(run, scores):
    run("fit scores.npz --logits --method temperature -o c.h5")
    peaks = []
    for repeats in (200, 2000):
        np.savez_compressed("new.npz", logits=np.tile(scores[0], (repeats, 1)))
        tracemalloc.start()
        run("predict c.h5 new.npz --logits -o p.npz")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 2**20
    found = np.load("p.npz")["probabilities"]
    np.testing.assert_allclose(found, np.tile(found[:200], (2000, 1)))


def test_a_failed_prediction_leaves_the_old_output(run, scores, tmp_path):
    run("fit scores.npz --logits --method temperature -o c.h5")
    np.save("new.npy", np.vstack([np.tile(scores[0], (50, 1)), [0, np.nan, 0]]))
    Path("p.csv").write_text("old")
    before = set(tmp_path.iterdir())
    run("predict c.h5 new.npy --logits -o p.csv", error="row 10000")
    assert (Path("p.csv").read_text(), set(tmp_path.iterdir())) == ("old", before)


def test_outputs_are_guarded(run, scores):
    run("fit scores.npz --logits -o c.h5")
    run("fit scores.npz --logits -o c.h5", error="--force")
    run("fit scores.npz --logits -o c.h5 --method platt --force")
    assert isinstance(skprobe.load("c.h5"), skprobe.PlattCalibrator)
    run("fit scores.npz --logits -o ./scores.npz --force", error="also an input")
    run("predict c.h5 scores.npz --logits -o scores.npz", error="also an input")
    for name in ("p.txt", "p.xlsx", "p.parquet", "p.csv.gz"):
        run(f"predict c.h5 scores.npz --logits -o {name}", error=".csv or .npz")
    run("fit @holdout.h5 --train @train.h5 --method platt -o d.h5", error="--train is for the probes")
