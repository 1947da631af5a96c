"""How the folder 0.1.0 was made, once, by the code of commit 162d8d2.

Unpack that commit, copy tests/released into its tests folder, and run `python -m tests.released.record` in its
root. The script refuses to replace the folder: records that a later version wrote would guard nothing.
"""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import joblib
import numpy as np

import skprobe
from tests.released import examples, surface
from tests.released.examples import RECORDS


def record_surface():
    with TemporaryDirectory() as name:
        folder = Path(name)
        found = {
            "names": surface.names(),
            "signatures": surface.signatures(),
            "flags": surface.flags(),
            "attributes": surface.attributes(),
            "comparisons": surface.comparisons(),
            "descriptions": surface.descriptions(),
            "predictions": surface.predictions(folder),
            "pt2_metadata": surface.pt2_metadata(folder),
            "onnx_metadata": surface.onnx_metadata(folder),
        }
    (RECORDS / "surface.json").write_text(json.dumps(found, indent=1) + "\n")


def record_estimators():
    X, y = examples.all_rows()
    expected = {}
    for name, make in examples.CALIBRATORS.items():
        calibrator = make().fit(*examples.fitting_rows(name))
        dump(calibrator, name)
        expected[name] = calibrator.predict_proba(X)
        expected[f"{name}_classes"] = calibrator.classes_
        if name == "search":
            expected["search_score"] = calibrator.score(X, y)
    for kind in examples.PROBES:
        probes = examples.trained_probes(kind)
        dump(probes, kind)
        expected[kind] = examples.probe_logits(probes)
    dump(skprobe.ProbeScalingCalibrator(probes=skprobe.LinearProbes(), fade=False), "unfitted")
    np.savez_compressed(RECORDS / "dumped.npz", **expected)


def record_activations():
    X, _ = examples.all_rows()
    in_memory = skprobe.Activations({name: X.block(name) for name in X.block_names}, X.logits, X.class_names)
    dump(in_memory[::3], "activations_in_memory")
    X._store.path = Path("cache.h5")  # The release pickles an absolute path, which would hold on one machine only.
    dump(X[::3], "activations_of_cache")


def record_fits():
    X, _ = examples.all_rows()
    fits = {name: make().fit(*examples.fitting_rows(name)) for name, make in examples.REPEATABLE.items()}
    np.savez_compressed(RECORDS / "fits.npz", **{name: fit.predict_proba(X) for name, fit in fits.items()})


def dump(value, name):
    joblib.dump(value, RECORDS / f"{name}.joblib")


if __name__ == "__main__":
    RECORDS.mkdir()
    record_estimators()
    record_activations()
    record_fits()
    record_surface()
