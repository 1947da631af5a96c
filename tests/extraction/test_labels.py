import numpy as np
import pytest
from torch import nn

from extract.labels import LabelMap
from extract.options import Options
from extract.sources.arrays import ArraySource
from skprobe.network.loading import LoadedModel

BIRDS = {
    "names": ["tench", "crane (n02)", "Great Dane", "crane (n04)"],
    "aliases": [["n01", "Tinca tinca"], ["n02", "crane"], ["n03"], ["n04", "crane"]],
}


def matched(labels, n_classes=4, names=None, aliases=None, classes=None, label_names=None):
    source = ArraySource(np.zeros(len(labels)), labels)
    source.label_names, source.labels_from_files = label_names, True
    model = LoadedModel(nn.Identity(), class_names=names, class_aliases=aliases)
    found = LabelMap(source, model, Options(classes=classes), n_classes)
    return found.columns(source.labels).tolist(), found.class_names


@pytest.mark.parametrize(
    ("labels", "setting", "columns"),
    [
        (["great_dane", " TENCH", "tinca  Tinca", "N04"], BIRDS, [2, 0, 0, 3]),
        (["1", "2.0"], BIRDS, [1, 2]),
        (["10", "2", "003"], {"n_classes": 11}, [10, 2, 3]),
        (["1.000e+00", "0"], {}, [1, 0]),
        (["1", "4", "2.0"], {"names": ["1", "2", "3", "4"]}, [0, 3, 1]),
        ([1, 4], {"classes": "1,2,3,4"}, [0, 3]),
        (["01", "1"], {"n_classes": 2, "classes": "1,01"}, [1, 0]),
        (["a", "A"], {"n_classes": 2, "names": ["A", "a"]}, [1, 0]),
        (["NA", "None"], {"n_classes": 2, "classes": "None, NA"}, [1, 0]),
        ([True, False], {"n_classes": 1}, [1, 0]),
        ([0, 1], {**BIRDS, "label_names": ["n03", "tench"]}, [2, 0]),
        ([0, 1], {"n_classes": 11, "label_names": ["10", "2"]}, [10, 2]),
        ([0, 1], {"n_classes": 2, "label_names": ["plane", "car"]}, [0, 1]),
    ],
)
def test_labels_find_their_columns(labels, setting, columns):
    assert matched(labels, **setting)[0] == columns


@pytest.mark.parametrize(
    ("labels", "setting", "cause"),
    [
        (["tench", "wolf", "yak"], BIRDS, "none of the 4 classes: 'wolf', 'yak'"),
        (["Crane"], BIRDS, r"ambiguous.*column 1.*column 3"),
        (["01", "1"], {}, "'01' and '1' would be the same class"),
        (["0", "1"], {"names": ["1", "2", "3", "4"]}, "classes: '0'"),
        (["1", "2", "3", "4"], {}, "'4'.*classes="),
        ([0.5, 7], {}, "'0.5', '7.0'"),
        (["cat", "Cat", "dog"], {"n_classes": 3}, "2 distinct labels"),
        (["Zebra", "ant"], {"n_classes": 2}, "another order"),
        (["cat"], {"classes": "cat,dog"}, "each of the 4"),
        ([0], {"label_names": ["cat", "dog"]}, "'cat', 'dog'.*no class names"),
        ([0], {"n_classes": 11, "label_names": sorted(map(str, range(11)))}, "name and its number differ"),
    ],
)
def test_what_cannot_be_matched_is_listed(labels, setting, cause):
    with pytest.raises(ValueError, match=cause):
        matched(labels, **setting)


def test_class_names_do_not_depend_on_how_labels_are_written():
    assert matched(["Dog", "Cat"], 2) == matched(["dog", "CAT "], 2) == ([1, 0], ["cat", "dog"])
    assert matched(["n01"], **BIRDS)[1] == matched([2], **BIRDS)[1] == BIRDS["names"]


def test_classes_from_a_file(tmp_path):
    (tmp_path / "classes.txt").write_bytes("owl\r\ncat, small\r\n\r\n".encode("utf-8-sig"))
    assert matched(["Cat, small"], 2, classes=tmp_path / "classes.txt") == ([1], ["owl", "cat, small"])
    with pytest.raises(FileNotFoundError, match="neither a file"):
        matched(["cat"], 2, classes="missing.txt")


@pytest.mark.parametrize(
    ("labels", "setting"),
    [
        ([0, 1, -1], {"n_classes": 3}),
        ([0, 1, -100], {"n_classes": 2}),
        (["tench", "-1.0"], BIRDS),
        (["cat", "dog", "-1"], {"n_classes": 3}),
        (["cat", "dog", "-1"], {"n_classes": 2}),
        ([0, -1], {"n_classes": 2, "label_names": ["plane", "car"]}),
    ],
)
def test_unlabelled_rows_are_to_be_dropped(labels, setting):
    with pytest.raises(ValueError, match="Drop those rows") as caught:
        matched(labels, **setting)
    assert "classes" not in str(caught.value)


def test_a_negative_number_may_be_a_named_class():
    assert matched([1, -1], n_classes=2, classes="-1,1")[0] == [1, 0]


@pytest.mark.parametrize("dtype", [object, bytes])
def test_labels_in_bytes_match_the_classes_of_a_checkpoint(dtype):
    source = ArraySource(np.zeros(2), np.array([b"cat", b"owl"], dtype))
    model = LoadedModel(nn.Identity(), recorded_classes=["owl", "cat"])
    assert LabelMap(source, model, Options(), 2).columns(source.labels).tolist() == [1, 0]
