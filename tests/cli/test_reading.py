"""The commands say what they read from a score file, and `info` shows what a file records."""

from pathlib import Path

import numpy as np
import pandas as pd

OLD_CACHE = Path(__file__).parents[1] / "released" / "version1" / "cache.h5"


def lines_of(text):
    return {" ".join(line.split()) for line in text.splitlines()}


def test_each_command_says_what_it_read(run, scores):
    logits, y = scores
    table = pd.DataFrame(logits, columns=["owl", "cat", "fox"]).assign(label=y, group=np.arange(200) // 2, note="a")
    table.to_csv("s.csv", index=False)
    table[["fox", "cat", "owl", "note", "group"]].to_csv("new.csv", index=False)
    expected = {
        "logits the columns 'owl', 'cat', 'fox'",
        "labels the column 'label'",
        "left out the column 'note'",
        "groups 100, from the column 'group'",
        "classes 3: 'owl', 'cat', 'fox'",
    }
    fit = run("fit s.csv --logits --method temperature --coverage 0.9 -o c.h5")
    assert expected | {"class order from the names of the score columns"} <= lines_of(fit.stderr)
    assert "What was read" not in fit.stdout
    assert expected <= lines_of(run("info c.h5").stdout)
    assert expected <= lines_of(run("compare s.csv --logits --methods temperature --json").stderr)
    assert expected <= lines_of(run("check c.h5 s.csv --logits --json").stderr)
    predicted = lines_of(run("predict c.h5 new.csv --logits -o p.csv").stderr)
    assert {"logits the columns 'owl', 'cat', 'fox'", "left out the columns 'note', 'group'"} <= predicted


def test_a_file_of_labels_and_the_class_of_a_single_score_are_named(run, scores):
    logits, y = scores
    np.save("val_logits.npy", logits[:, 1] - logits[:, [0, 2]].max(axis=1))
    np.save("val_labels.npy", np.where(y == 1, "yes", "no"))
    said = lines_of(run("fit val_logits.npy --logits --method temperature -o c.h5").stderr)
    assert {"logits the whole file", "score is for the class 'yes'", "labels the file 'val_labels.npy'"} <= said


def test_an_old_file_shows_only_what_it_records(run):
    Path("old.h5").write_bytes(OLD_CACHE.read_bytes())
    names = {
        line.split()[0] for line in run("info old.h5").stdout.partition("What was read:\n")[2].splitlines() if line
    }
    assert {"classes", "preprocessing", "input"} <= names
    assert not names & {"labels", "class"}
