"""Real models from extraction to exported files, and what serving costs."""

import itertools
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from scipy.special import softmax

from benchmarks.reference import DEVICES, images, network
from benchmarks.targets import KnownMiss, assert_at_most
from benchmarks.timing import relative_time
from extract import extract_activations
from skprobe import CalibratedModel, ProbeScalingCalibrator, save
from skprobe.network.loading import LoadedModel, load_model
from skprobe.serving.export import export_verified
from tests.exported import run_exported
from tests.serving_cost import dearest_calibrator, with_every_probe
from tests.synthetic import SHARED

DISTILBERT = "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english"
pytestmark = pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")


def enlarged(n_rows):
    X = torch.tensor(images("vgg", "holdout")[0][:n_rows])
    return torch.nn.functional.interpolate(X, size=224, mode="bilinear").expand(-1, 3, -1, -1).numpy() * 2 - 1


def model_and_data(name):
    if name == "vgg":
        return network("vgg"), *(part[:1000] for part in images("vgg", "holdout"))
    if name == "distilbert":
        if not SHARED.is_dir():
            pytest.skip("needs the SST-2 sentences in ../shared")
        loaded, lines = load_model(DISTILBERT), (SHARED / "data" / "sst2_dev.tsv").read_text().splitlines()[1:201]
        texts, labels = zip(*(line.split("\t") for line in lines), strict=True)
        return (
            loaded.module,
            {k: v.numpy() for k, v in loaded.preprocessor.tokenize(list(texts)).items()},
            np.array(labels, int),
        )
    spec, n_rows = ("timm:resnet18.a1_in1k", 128) if name == "resnet18" else ("hf:google/vit-base-patch16-224", 48)
    model, X = load_model(spec).module.eval(), enlarged(n_rows)
    with torch.no_grad():
        output = model(torch.tensor(X))
    # These are not ImageNet's pictures, so each kind of garment is labelled with the class that suits it best.
    beliefs, garments = softmax(getattr(output, "logits", output).numpy(), axis=1), images("vgg", "holdout")[1][:n_rows]
    return model, X, (np.eye(10)[garments].T @ beliefs).argmax(axis=1)[garments]


@pytest.mark.parametrize("name", ["vgg", "resnet18", "vit", "distilbert"])
def test_saved_served_and_exported_probabilities_agree(name, tmp_path, report):
    model, inputs, labels = model_and_data(name)
    some = {key: value[:16] for key, value in inputs.items()} if name == "distilbert" else inputs[:16]
    tensors = {key: torch.tensor(value) for key, value in some.items()} if name == "distilbert" else torch.tensor(some)
    for dtype, tolerance in (("float16", 2e-3), ("float32", 1e-5)):
        X, y = extract_activations(model, (inputs, labels), tmp_path / f"{dtype}.h5", dtype=dtype, device="cpu")
        calibrator = ProbeScalingCalibrator().fit(X, y)
        assert calibrator.weights_[:-1].any()
        save(calibrator, tmp_path / "calibrator.h5")
        code = (
            f"import numpy, skprobe; X = skprobe.load_cache('{dtype}.h5')[0][:16];"
            "numpy.save('proba', skprobe.load('calibrator.h5').predict_proba(X))"
        )
        subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
        served = CalibratedModel(model, calibrator)
        logits = {"module": (served(**tensors) if name == "distilbert" else served(tensors)).numpy()}
        for suffix in ("onnx", "pt2"):
            export_verified(calibrator, LoadedModel(model), tmp_path / f"model.{suffix}")
            logits[suffix] = run_exported(tmp_path / f"model.{suffix}", some)
        expected = np.load(tmp_path / "proba.npy")
        gaps = {form: np.abs(softmax(values.astype(float), axis=1) - expected).max() for form, values in logits.items()}
        report(f"{dtype}: " + ", ".join(f"{form} {gap:.1e}" for form, gap in gaps.items()))
        assert max(gaps.values()) <= tolerance


def untrained(name, n_rows):
    """Latency does not depend on the weights."""
    torch.manual_seed(0)
    if name == "distilbert":
        transformers = pytest.importorskip("transformers")
        inputs = {"input_ids": torch.randint(30000, (n_rows, 64)), "attention_mask": torch.ones(n_rows, 64).long()}
        return transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig()).eval(), inputs, 2
    n_classes = int(name.split("-")[1])
    model = pytest.importorskip("timm").create_model("resnet18", num_classes=n_classes).eval()
    return model, {"x": torch.randn(n_rows, 3, 224, 224)}, n_classes


def relative_latency(name, n_rows, device, benchmark, report, prepare=lambda model: model):
    """The calibrated model's time over the bare model's."""
    model, inputs, n_classes = untrained(name, 32)
    served = with_every_probe(model, {key: value[:2] for key, value in inputs.items()}, n_classes).to(device)
    batch = {key: value[:n_rows].to(device) for key, value in inputs.items()}
    job = partial(prepare(served), **batch)
    peer = partial(prepare(model.to(device)), **batch)
    with torch.inference_mode():
        ratio, seconds = relative_time(benchmark, job, peer, rounds=20 if (device, n_rows) == ("cpu", 32) else 200)
    report(f"{ratio:.3f}x the bare model's {seconds * 1e3:.1f} ms")
    return ratio


def compiled(model):
    return torch.compile(model, fullgraph=True, dynamic=False)


@pytest.mark.parametrize("name", ["resnet18-10", "distilbert"])
@pytest.mark.parametrize("n_rows", [1, 32])
def test_latency_on_a_cpu(name, n_rows, benchmark, report):
    known = {("resnet18-10", 1): KnownMiss(1.06, limit=1.1, is_strict=False)}
    assert_at_most(relative_latency(name, n_rows, "cpu", benchmark, report), 1.05, known.get((name, n_rows)))


@pytest.mark.gpu
@pytest.mark.parametrize("n_rows", [1, 32])
def test_eager_latency_on_a_gpu(n_rows, benchmark, report):
    assert relative_latency("resnet18-10", n_rows, "cuda", benchmark, report) <= 1.4


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("n_rows", [1, 32])
def test_compiled_latency(n_rows, device, benchmark, report):
    torch.compiler.reset()
    assert relative_latency("resnet18-10", n_rows, device, benchmark, report, compiled) <= 1.1


@pytest.mark.parametrize(
    ("name", "device"),
    [
        ("resnet18-1000", "cpu"),
        *(pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in ["resnet18-1000", "distilbert"]),
    ],
)
@pytest.mark.parametrize("n_rows", [1, 32])
def test_report_latency(name, n_rows, device, benchmark, report):
    """A measurement for docs/results.md, with no target."""
    relative_latency(name, n_rows, device, benchmark, report)


@pytest.mark.parametrize(("n_rows", "target"), [(1, 1.06), (32, 1.04)])
def test_the_onnx_file_beside_the_bare_networks(n_rows, target, tmp_path, benchmark, report):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = untrained("resnet18-10", 1)[0]
    x = torch.randn(32, 3, 96, 96)
    export_verified(dearest_calibrator(model, {"x": x[:2]}, 10), LoadedModel(model), tmp_path / "served.onnx")
    torch.onnx.export(model, (x,), tmp_path / "bare.onnx", dynamic_shapes=({0: "batch"},), dynamo=True, verbose=False)
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Or idle threads slow the other file.

    def in_several_sessions(name):
        """Where a session's weights lie in memory moves its time by a few percent, so five sessions take turns."""
        path = tmp_path / f"{name}.onnx"
        sessions = [onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"]) for _ in range(5)]
        feed = {sessions[0].get_inputs()[0].name: x[:n_rows].numpy()}
        turns = itertools.cycle([session for session in sessions for _ in range(rounds // 5)])
        return lambda: next(turns).run(None, feed)

    rounds = 500 if n_rows == 1 else 150
    ratio, seconds = relative_time(benchmark, in_several_sessions("served"), in_several_sessions("bare"), rounds)
    report(f"{ratio:.3f}x the bare file's {seconds * 1e3:.1f} ms")
    known = {1: KnownMiss(1.061, limit=1.08, is_strict=False)}
    assert_at_most(ratio, target, known.get(n_rows))
