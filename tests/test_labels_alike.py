"""Extraction and score files read labels and their column in one way."""

import numpy as np
import pytest
from torch import nn

from extract.labels import LabelMap
from extract.options import Options
from extract.sources.tables import read_table_source
from skprobe.files.scores import ScoreOptions, read_scores
from skprobe.messages import CalibrationWarning
from skprobe.network.loading import LoadedModel
from skprobe.preprocessing.texts import FunctionTokenizer


def extracted(path, header, cells, n_classes, classes):
    path.write_text("\n".join([f"text;{header}", *(f"fine;{cell}" for cell in cells)]), "utf-8")
    model = LoadedModel(nn.Identity(), preprocessor=FunctionTokenizer(dict))
    source = read_table_source(path, model, Options())
    return LabelMap(source, model, Options(classes=classes), n_classes).columns(source.labels).tolist()


def scored(path, header, cells, n_classes, classes):
    titles = "".join(f"z{column};" for column in range(n_classes))
    path.write_text("\n".join([titles + header, *("2.5;" * n_classes + cell for cell in cells)]), "utf-8")
    return read_scores(path, ScoreOptions(logits=True, classes=classes))[1].tolist()


@pytest.fixture(params=[extracted, scored])
def read(request, tmp_path):
    def read(cells, header="label", n_classes=3, classes=None):
        return request.param(tmp_path / "rows.csv", header, cells, n_classes, classes)

    return read


@pytest.mark.parametrize(
    ("cells", "setting", "columns"),
    [
        (["1.000000000000000000e+01", "0.000000000000000000e+00", "10"], {"n_classes": 11}, [10, 0, 10]),
        (["2.00", "+1", "'2", "０"], {}, [2, 1, 2, 0]),
        (["1,0", "2,0", "0,0"], {}, [1, 2, 0]),
        (["Lyon, France", "Nice, France", "Rome"], {}, [0, 1, 2]),
        (["02", "01", "00"], {}, [2, 1, 0]),
        (["−1", "1.0", "0"], {"classes": "-1,0,1"}, [0, 2, 1]),
        (["01", "1"], {"classes": "1,01,2"}, [1, 0]),
        (["Great_Dane", "CAT"], {"classes": "cat,great dane,owl"}, [1, 0]),
        (["owl", "cat", "Cat", "dog"], {}, [2, 0, 0, 1]),
        (["TRUE", "FALSE"], {"n_classes": 2}, [1, 0]),
        *((["2", "0"], {"header": name}, [2, 0]) for name in ("y_true", "True Label", "ground_truth", "y", "class")),
        (["2;1", "0;1"], {"header": "label;id"}, [2, 0]),
    ],
)
def test_labels_find_the_same_columns(read, cells, setting, columns):
    assert read(cells, **setting) == columns


@pytest.mark.parametrize(
    ("cells", "setting", "cause"),
    [
        (["01", "1"], {}, "'01' and '1' would be the same class"),
        (["CAT"], {"classes": "cat,Cat,dog"}, "ambiguous.*column 0.*column 1"),
        (["0"], {"classes": "1,2,3"}, "'0'.*with (--classes|classes=)"),
        (["1,000"], {"classes": "0,1,2"}, "'1,000'.*with (--classes|classes=)"),
        (["90071992547409931"], {"classes": "1,2,90071992547409930"}, "'90071992547409931'.*with (--classes|classes=)"),
        (["cat", "Cat", "dog"], {}, "2 distinct labels"),
        (["Zebra", "ant", "cat"], {}, "another order"),
        (["joy", "love", "joy,love", "anger"], {}, "'joy,love' seems to list several classes"),
        (["cat"], {"classes": "cat,dog"}, "each of the 3"),
        (["0;1"], {"header": "label;target"}, "'label', 'target'.*(--label-column|label_column=)"),
    ],
)
def test_the_same_labels_are_refused(read, cells, setting, cause):
    with pytest.raises(ValueError, match=cause):
        read(cells, **setting)


@pytest.mark.parametrize(
    ("cells", "setting", "columns", "cause"),
    [
        (["A", "C", "1"], {"classes": "A,B,C"}, [0, 2, 1], "others are numbers.*'1' is read as 'B'"),
        (["1", "2,0", "0"], {}, [1, 2, 0], "'2,0' is read as the number 2.*several classes"),
        (["joy", "joy,love", "anger"], {}, [1, 2, 0], "'joy,love' seems to list several classes"),
        (["joy", "joy|love", "love"], {}, [0, 1, 2], "seems to list several classes"),
        (["fear", "joy,love", "anger"], {}, [1, 2, 0], "seems to list several classes"),
    ],
)
def test_labels_that_may_mean_something_else_get_a_warning(read, cells, setting, columns, cause):
    with pytest.warns(CalibrationWarning, match=cause):
        assert read(cells, **setting) == columns


def test_a_file_of_classes_may_be_utf16(read, tmp_path):
    (tmp_path / "classes.txt").write_text("owl\r\nbäse\r\ncat\r\n", "utf-16")
    assert read(["bäse", "owl"], classes=str(tmp_path / "classes.txt")) == [1, 0]


def test_label_outranks_y_true_only_where_it_cannot_be_a_prediction(tmp_path):
    table = (tmp_path / "rows.csv", "y_true;label", ["0;1"], 2, None)
    assert extracted(*table) == [1]
    with pytest.raises(ValueError, match="--label-column|label_column="):
        scored(*table)


@pytest.mark.parametrize("scores", ["scores.csv", "scores.npz"])
def test_the_label_column_is_looked_for_in_the_file_of_labels(tmp_path, scores):
    (tmp_path / "scores.csv").write_text("logit_0,logit_1\n0.5,1.5\n2.5,0.5\n")
    np.savez(tmp_path / "scores.npz", logits=[[0.5, 1.5], [2.5, 0.5]])
    (tmp_path / "labels.csv").write_text("site,diagnosis\n0,1\n0,0\n")
    options = ScoreOptions(logits=True, label_column="diagnosis")
    assert read_scores(tmp_path / scores, options, tmp_path / "labels.csv")[1].tolist() == [1, 0]
    with pytest.raises(ValueError, match="no columns called 'diagnosis'"):
        read_scores(tmp_path / scores, options)
