"""How the folders 0.1.0 and 0.2.0 were made, once each, by the code of their releases.

Unpack the release's commit, copy the Python files of tests/released into the same folder there, and run
`python -m tests.released.record` in its root. The script writes only the records that are missing, in the folder of
the version that is imported. Records that a later version wrote would guard nothing.
"""

import io
import json
import pickle
from pathlib import Path
from tempfile import TemporaryDirectory
from types import FunctionType, MethodType

import joblib
import numpy as np

import skprobe
from tests.released import examples, objects, surface

RECORDS = Path(__file__).parent / skprobe.__version__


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
            "policies": surface.policies(folder),
        }
    (RECORDS / "surface.json").write_text(json.dumps(found, indent=1) + "\n")


def record_objects():
    folder = RECORDS / "objects"
    folder.mkdir()
    expected = {}
    for name, make in objects.MAKERS[skprobe.__version__].items():
        value = make()
        if name.startswith("served_"):
            calibrator = value
            value = objects.served(name, calibrator)
            joblib.dump((calibrator, value.state_dict()), folder / f"{name}.state_dict.joblib", compress=3)
        joblib.dump(value, folder / f"{name}.joblib", compress=3)
        expected |= {f"{name}/{key}": array for key, array in objects.observed(value).items()}
    np.savez_compressed(folder / "expected.npz", **expected)


class NameCollector(pickle.Pickler):
    """Note each class, function and method of ours that a pickle names."""

    def __init__(self):
        super().__init__(io.BytesIO())
        self.names = set()

    def persistent_id(self, value):
        is_named = isinstance(value, type | FunctionType | MethodType)
        if is_named and str(value.__module__).partition(".")[0] in ("skprobe", "extract"):
            self.names.add(f"{value.__module__}:{value.__qualname__}")


def record_pickled_names():
    from tests.released import foreign_models  # It is imported here because its test helpers are not in release 0.1.

    found = {}
    for make_model in foreign_models.MODELS:
        for kind, make in foreign_models.objects_around(*make_model()):
            collector = NameCollector()
            collector.dump(make())
            found[f"{kind}, {make_model.__name__}"] = sorted(collector.names)
    (RECORDS / "pickled_names.json").write_text(json.dumps(found, indent=1) + "\n")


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
    if not RECORDS.exists():
        RECORDS.mkdir()
        record_surface()
        if skprobe.__version__ == "0.1.0":
            record_estimators()
            record_activations()
            record_fits()
    if not (RECORDS / "objects").exists():
        record_objects()
    if skprobe.__version__ != "0.1.0" and not (RECORDS / "pickled_names.json").exists():
        record_pickled_names()
