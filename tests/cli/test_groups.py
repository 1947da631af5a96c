import numpy as np
import pandas as pd
import pytest

import skprobe

FIT = "--logits --method temperature --min-recall 0.8 -o policy.h5 --force"


@pytest.fixture
def scans():
    """Three scans each of 200 patients, in random order."""
    random = np.random.default_rng(0)
    patient = random.permutation(np.arange(600) // 3)
    y = patient % 2
    z = 2 * y - 1 + random.normal(size=600)
    return pd.DataFrame({"patient": [f"P{each}" for each in patient], "logit_0": -z, "logit_1": z, "label": y})


def write(frame, name):
    if name.endswith(".npz"):
        others = {key: np.array(frame[key].tolist()) for key in frame if not key.startswith("logit")}
        np.savez(name, logits=frame[["logit_0", "logit_1"]].to_numpy(), **others)
    elif name.endswith(".parquet"):
        frame.to_parquet(name)
    else:
        frame.to_csv(name, index=False)


@pytest.mark.parametrize("name", ["s.csv", "s.npz", "s.parquet"])
def test_groups_are_suggested_but_read_only_when_named(run, scans, name):
    write(scans, name)
    stderr = run(f"fit {name} {FIT}").stderr
    assert "200 values in 600 rows" in stderr
    assert "--group-column patient" in stderr
    by_row = skprobe.load("policy.h5").guarantees_

    assert "--group-column" not in run(f"fit {name} {FIT} --group-column patient --id-column patient").stderr
    by_flag = skprobe.load("policy.h5").guarantees_
    write(scans.rename(columns={"patient": "group"}), name)
    run(f"fit {name} {FIT}")
    assert by_flag == skprobe.load("policy.h5").guarantees_ != by_row


def test_repeated_ids_are_pointed_out_to_fit_and_check(run, scans):
    write(scans, "s.csv")
    assert "600 rows have 200 ids" in run(f"fit s.csv {FIT} --id-column patient").stderr
    assert "--group-column patient" in run("check policy.h5 s.csv --logits").stderr
    assert "--group-column" not in run("check policy.h5 s.csv --logits --group-column patient").stderr
    assert "--group-column" not in run("fit s.csv --logits --method temperature -o plain.h5").stderr


def test_other_columns_are_not_taken_for_groups(run, scans):
    rows = np.arange(600)
    others = scans.assign(patient=rows, age=rows % 70, site=[f"S{row % 5}" for row in rows], index=rows % 300)
    write(others.assign(text=[f"note {row % 100}" for row in rows]), "s.csv")
    assert "--group-column" not in run(f"fit s.csv {FIT}").stderr


def test_a_group_column_must_exist_and_be_no_score(run, scans):
    write(scans, "s.csv")
    run(f"fit s.csv {FIT} --group-column ward", error="no columns called 'ward'")
    run(f"fit s.csv {FIT} --group-column logit_0 --score-columns logit_*", error="cannot be both the group")
    np.save("s.npy", scans[["logit_0", "logit_1"]].to_numpy())
    run(f"fit s.npy {FIT} --group-column patient", error="single array")
