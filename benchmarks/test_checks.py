"""What the checks on the user's rows cost, that healthy models pass them, and that a masked model keeps its bound."""

import csv
import os
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.io import wavfile
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import skprobe
from benchmarks.reference import DISTILBERT, images, network
from extract import extract_activations, job
from extract.row_check import RowCheck
from skprobe.network import identity
from skprobe.network.copies import Snapshot
from tests.language_models import TEXTS, classifier, tiny_tokenizer, transformers
from tests.network.test_families import LAYERS
from tests.synthetic import SHARED, needs_shared

# Some models here are untrained, so some warnings are due. One from a check is a false alarm, and fails the benchmark.
pytestmark = pytest.mark.filterwarnings(
    "ignore::skprobe.messages.CalibrationWarning",
    "error:(A row's result|The features of|The model is random|skprobe's logits differ)",
)

N_ROWS = 2000
OPTIONS = {"device": "cpu", "workers": 0, "progress": False}  # The time of workers would not be counted.
CHECKS = [
    (RowCheck, "start"),
    (RowCheck, "watch"),
    (RowCheck, "finish"),
    (Snapshot, "__init__"),
    (Snapshot, "warn_if_changed"),
    (job, "check_own_logits"),
    (identity, "noise_reference"),
]


def added_by_checks(monkeypatch, report, model, data):
    """Return the CPU time of the checks over that of the rest of the same extraction."""
    seconds = []

    def timed(function):
        def run(*args, **kwargs):
            started = time.process_time()
            result = function(*args, **kwargs)
            seconds.append(time.process_time() - started)
            return result

        return run

    for owner, name in CHECKS:
        monkeypatch.setattr(owner, name, timed(getattr(owner, name)))
    started = time.process_time()
    extract_activations(model, data, **OPTIONS)
    rest = time.process_time() - started - sum(seconds)
    report(f"the checks took {sum(seconds):.2f} s, and the rest {rest:.1f} s: they add {sum(seconds) / rest:.1%}")
    return sum(seconds) / rest


def test_the_cost_with_resnet18(monkeypatch, report):
    image = pytest.importorskip("PIL.Image")
    pixels = np.random.default_rng(0).integers(0, 256, (N_ROWS, 32, 32, 3), np.uint8)
    pipeline = transformers.pipeline("image-classification", "timm/resnet18.a1_in1k", device="cpu")
    assert added_by_checks(monkeypatch, report, pipeline, [image.fromarray(row) for row in pixels]) <= 0.03


@needs_shared
def test_the_cost_with_distilbert(monkeypatch, report):
    texts = []
    for split in ("test", "dev"):
        with (SHARED / "data" / f"sst2_{split}.tsv").open(encoding="utf-8", newline="") as file:
            texts += [row["text"] for row in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)]
    pipeline = transformers.pipeline("text-classification", DISTILBERT.removeprefix("hf:"), device="cpu")
    assert added_by_checks(monkeypatch, report, pipeline, texts[:N_ROWS]) <= 0.03


@pytest.fixture
def assert_no_alarm(monkeypatch):
    """Extract in float32 and with amp, and see that the trials ran and that no block was mended or left out."""
    start, run_trials = RowCheck.start, RowCheck._run_trials
    changes = []

    def same_plan(self, plan, *args):
        assert start(self, plan, *args) == plan
        return plan

    def recorded(self, trials):
        for cause, change in run_trials(self, trials):
            changes.append(change)
            yield cause, change

    def check(model, inputs, **options):
        for amp in (False, True):
            extract_activations(model, (inputs, None), amp=amp, **OPTIONS, **options)
        assert len(changes) >= 4
        assert None not in changes
        return max(max([change.logits, *change.blocks.values()]) for change in changes)

    monkeypatch.setattr(RowCheck, "start", same_plan)
    monkeypatch.setattr(RowCheck, "_run_trials", recorded)
    return check


@pytest.mark.parametrize("name", ["vgg", "resnet", "vgg_cifar100", "cifar10_resnet20", "cifar10_resnet56"])
def test_no_false_alarm_on_a_reference_network(assert_no_alarm, report, name):
    largest = assert_no_alarm(network(name), images(name, "test")[0][:48])
    report(f"the largest change is {largest:.1g} of the tolerance")


@pytest.mark.parametrize("kind", LAYERS)
def test_no_false_alarm_on_a_text_family(assert_no_alarm, report, kind):
    texts = [f"{first} {second}" for first in TEXTS for second in TEXTS]
    largest = assert_no_alarm(classifier(kind), texts, tokenizer=tiny_tokenizer())
    report(f"the largest change is {largest:.1g} of the tolerance")


TIMM = ["resnet18", "efficientnet_b0", "convnext_atto", "mobilenetv3_small_100", "vit_tiny_patch16_224"]


@pytest.mark.parametrize("name", [*TIMM, "swin_tiny_patch4_window7_224"])
def test_no_false_alarm_on_a_timm_family(assert_no_alarm, report, name):
    torch.manual_seed(0)
    size = {"img_size": 64} if "224" in name else {}
    model = pytest.importorskip("timm").create_model(name, num_classes=10, **size)
    largest = assert_no_alarm(model, torch.randn(24, 3, 64, 64))
    report(f"the largest change is {largest:.1g} of the tolerance")


class DigitNet(nn.Module):
    """A log spectrogram and three strided convolutions, of which only the real frames are averaged."""

    def __init__(self):
        super().__init__()
        self.register_buffer("window", torch.hann_window(256))
        layers = [
            nn.Sequential(nn.Conv1d(n_in, 32, 3, stride), nn.ReLU()) for n_in, stride in ((129, 2), (32, 1), (32, 1))
        ]
        self.layers = nn.Sequential(*layers)
        self.head = nn.Linear(32, 10)

    def forward(self, clips, mask):
        spectra = torch.stft(clips, 256, 64, window=self.window, center=False, return_complex=True)
        frames = self.layers((spectra.abs() + 1e-2).log() / 3)
        n_spectra = (mask.sum(1, keepdim=True) - 256) // 64 + 1
        n_real = (n_spectra - 3) // 2 + 1 - 4
        is_real = torch.arange(frames.shape[2]) < n_real
        return self.head((frames * is_real[:, None]).sum(2) / n_real)


def with_mask(items):
    clips = [clip for clip, _ in items]
    masks = [torch.ones_like(clip, dtype=torch.bool) for clip in clips]
    labels = torch.tensor([digit for _, digit in items])
    return pad_sequence(clips, batch_first=True), pad_sequence(masks, batch_first=True), labels


def spoken_digits():
    """Return (clip, digit) for each recording of the Free Spoken Digit Dataset, in a seeded random order."""
    if "SKPROBE_FSDD" not in os.environ:
        pytest.skip("needs SKPROBE_FSDD, the folder `recordings` of the Free Spoken Digit Dataset")
    items = []
    for path in sorted(Path(os.environ["SKPROBE_FSDD"]).glob("*.wav")):
        clip = torch.tensor(wavfile.read(path)[1], dtype=torch.float32)
        items.append((clip / clip.abs().max(), int(path.name[0])))
    return [items[index] for index in np.random.default_rng(0).permutation(len(items))]


def trained(items):
    torch.manual_seed(0)
    model = DigitNet()
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(12):
        for clips, mask, labels in DataLoader(items, 16, shuffle=True, collate_fn=with_mask):
            optimizer.zero_grad()
            functional.cross_entropy(model(clips, mask), labels).backward()
            optimizer.step()
    return model.eval().requires_grad_(False)


def test_a_policy_for_spoken_digits_keeps_its_bound_one_clip_at_a_time(report):
    items = spoken_digits()
    model, rest = trained(items[:600]), items[600:]
    X, y = extract_activations(model, DataLoader(rest, 64, collate_fn=with_mask), **OPTIONS)
    error_rates, accepted_shares, differences = [], [], []
    for seed in range(10):
        holdout, test = np.split(np.random.default_rng(seed).permutation(len(rest)), 2)
        policy = skprobe.DecisionPolicy(skprobe.ProbeScalingCalibrator(), max_error=0.05).fit(X[holdout], y[holdout])
        served = skprobe.CalibratedModel(model, policy)
        with torch.no_grad():
            results = [served(*with_mask([rest[row]])[:2]) for row in test]
        probabilities = torch.cat([result["logits"] for result in results]).softmax(1).numpy()
        is_accepted = torch.cat([result["accept"] for result in results]).numpy().astype(bool)
        error_rates.append(np.mean((probabilities.argmax(1) != y[test])[is_accepted]))
        accepted_shares.append(is_accepted.mean())
        differences.append(np.abs(probabilities - policy.predict_proba(X[test])).max())
    report(
        f"the network errs on {np.mean(X.logits.argmax(1) != y):.1%}; served alone, the policy accepts "
        f"{np.mean(accepted_shares):.0%} and errs on {np.mean(error_rates):.1%} (at most {max(error_rates):.1%}), with "
        f"probabilities within {max(differences):.1g} of those in padded batches"
    )
    assert np.mean(error_rates) <= 0.05
    assert max(differences) <= 0.01
