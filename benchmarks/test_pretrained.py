"""From a published model and two tables to a calibrator, by the command alone."""

import subprocess
import sys

from skprobe import ProbeScalingCalibrator, TemperatureCalibrator, Uncalibrated, load_cache
from tests.synthetic import SHARED, needs_shared, nll

MODEL = "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english"


@needs_shared
def test_distilbert_on_sst2(tmp_path, report):
    for split in ("test", "dev"):
        table, cache = SHARED / "data" / f"sst2_{split}.tsv", tmp_path / f"sst2_{split}.h5"
        subprocess.run([sys.executable, "-m", "extract", MODEL, table, "-o", cache], check=True)
    holdout, unseen = load_cache(tmp_path / "sst2_test.h5"), load_cache(tmp_path / "sst2_dev.h5")
    assert (len(holdout[1]), len(unseen[1])) == (1821, 872)
    network, temperature, probes = (
        nll(method().fit(*holdout), *unseen) for method in (Uncalibrated, TemperatureCalibrator, ProbeScalingCalibrator)
    )
    report(f"NLL on SST-2 dev: network {network:.4f}, temperature {temperature:.4f}, probe scaling {probes:.4f}")
    assert probes <= 0.230
