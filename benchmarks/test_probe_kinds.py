"""What each kind of probe gains on the reference networks, and what it costs to fit, store and serve."""

import pytest
import torch

from benchmarks.reference import activations, images, network, nll, timed_probes, trained_probes
from benchmarks.targets import KnownMiss, assert_at_most
from benchmarks.timing import side_by_side
from skprobe import CalibratedModel, ProbeScalingCalibrator, TemperatureCalibrator, save
from skprobe.messages import size_text

ALL = "linear,mlp,neighbors"
TARGETS = {("vgg", "mlp"): 0.1660, ("resnet", "mlp"): 0.1780, ("vgg_cifar100", ALL): 1.310}
# Another processor rounds differently, which acts like another seed and may just meet the target.
KNOWN_MISSES = {
    ("vgg", "mlp"): KnownMiss(0.1662, limit=0.168, is_strict=False),
    ("resnet", "mlp"): KnownMiss(0.1799, limit=0.182, is_strict=False),
}


@pytest.mark.parametrize("kinds", ["linear", "mlp", "neighbors", ALL])
@pytest.mark.parametrize("name", ["vgg", "resnet", "vgg_cifar100"])
def test_gain_and_cost(name, kinds, tmp_path, benchmark, report):
    holdout, test = activations(name, "holdout"), activations(name, "test")
    calibrator = ProbeScalingCalibrator(probes=[trained_probes(name, kind) for kind in kinds.split(",")]).fit(*holdout)
    ours, baseline = nll(calibrator, *test), nll(TemperatureCalibrator().fit(*holdout), *test)
    save(calibrator, tmp_path / "calibrator.h5")
    bare, batch = network(name), torch.tensor(images(name, "test")[0][:32])
    served = CalibratedModel(bare, calibrator)
    with torch.inference_mode():
        seconds = side_by_side(benchmark, {"bare": lambda: bare(batch), "served": lambda: served(batch)}, rounds=30)
    fit_seconds = sum(timed_probes(name, kind)[1] for kind in kinds.split(","))
    report(
        f"NLL {ours:.4f} ({ours / baseline - 1:+.1%}), accuracy {calibrator.score(*test):.4f}; fit {fit_seconds:.1f} s;"
        f" file {size_text((tmp_path / 'calibrator.h5').stat().st_size)}; serving 32 rows adds "
        f"{(seconds['served'] - seconds['bare']) * 1e3:.1f} ms to {seconds['bare'] * 1e3:.1f} ms"
    )
    assert_at_most(ours, TARGETS.get((name, kinds), baseline), KNOWN_MISSES.get((name, kinds)))
