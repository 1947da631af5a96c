import pytest
import torch
from numpy.testing import assert_array_equal
from torch import nn

from extract.api import execute
from extract.job import Job
from extract.options import Options
from skprobe.messages import CalibrationWarning
from skprobe.network.loading import LoadedModel
from skprobe.preprocessing.texts import FunctionTokenizer

pytestmark = pytest.mark.filterwarnings("ignore:THE NETWORK IS NEAR CHANCE", "ignore:No hidden layers")


class Lengths(nn.Module):
    """Its logits are the lengths of the text and of its pair."""

    def forward(self, lengths):
        return lengths.float()


def tokenize(texts, pairs=None):
    pairs = pairs or [""] * len(texts)
    return {"lengths": torch.tensor([[len(a), len(b)] for a, b in zip(texts, pairs, strict=True)])}


def job(data, **options):
    preprocessor = FunctionTokenizer(tokenize, {"kind": "length"})
    model = LoadedModel(Lengths(), class_names=["None", "Good"], preprocessor=preprocessor)
    return Job(model, data, Options(progress=False, device="cpu", batch_size=2, **options))


@pytest.fixture
def table(tmp_path):
    def write(content, name="rows.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(content.encode(encoding))
        return tmp_path / name

    return write


@pytest.mark.filterwarnings("ignore:Some labels are class names")
def test_a_table_as_people_save_it_is_the_same_job(table):
    clean = job(table('text,label\nNA,None\n"a\nb",Good\ncafé,1\n'))
    messy = 'Reviews\r\n\r\n Review ;CLASS;\r\nNA; none;\r\n;;\r\n"a\r\nb";GOOD ;\r\ncafé ;1.0;\r\n'
    records = '{"text": "NA", "label": 0}\n{"text": "a\\nb", "label": "good"}\n{"text": "café", "label": 1}'
    with pytest.warns(CalibrationWarning, match="line 5"):
        assert job(table(messy, encoding="utf-16")).digest == clean.digest
    assert job(table(records, "a.jsonl")).digest == clean.digest
    assert job(table('text,label\nNB,None\n"a\nb",Good\ncafé,1\n')).digest != clean.digest
    X, y = execute(clean, None)
    assert (X.logits[:, 0].tolist(), y.tolist()) == ([2, 3, 4], [0, 1, 1])


@pytest.mark.parametrize(
    ("header", "options"),
    [
        ("id,premise,hypothesis,target,group", {}),
        (
            "key,Q,A,truth,user",
            {"id_column": "key", "text_column": "q", "pair_column": "a", "label_column": "truth"}
            | {"group_column": "user", "workers": 2},
        ),
    ],
)
def test_pairs_ids_and_groups(header, options, table, tmp_path):
    X, y = execute(job(table(f"{header}\n07,a,bb,1,u\n7,ccc,d,0,u\nx,ee,f,0,v\n"), **options), tmp_path / "out.h5")
    assert_array_equal(X.logits, [[1, 2], [3, 1], [2, 1]])
    assert (y.tolist(), X.row_ids.tolist(), X.groups.tolist()) == ([1, 0, 0], ["07", "7", "x"], ["u", "u", "v"])


@pytest.mark.parametrize(
    ("content", "options"),
    [("text\na\nb\n", {}), ("id,text\n1,a\n2,b\n", {}), ("text,label\na,?\nb,\n", {"no_labels": True})],
)
def test_unlabelled_tables(content, options, table):
    X, y = execute(job(table(content), **options), None)
    assert (len(X), y, X.class_names) == (2, None, ["None", "Good"])


def test_an_empty_text_is_kept_and_told(table):
    with pytest.warns(CalibrationWarning, match="empty on line 3"):
        assert job(table("text,label\na,1\n,0\n")).source.n_rows == 2


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        ("text,stars\na,1\n", {}, "'stars'.*label_column=.*no_labels=True"),
        ("good film,1\nbad film,0\n", {}, "no text column.*add a header"),
        ("text,label,target\na,1,0\n", {}, "'label', 'target'.*label_column="),
        ("text,premise,hypothesis,label\na,b,c,1\n", {}, "several columns.*pair_column="),
        ("text,label\na,1\nb,\n", {}, "empty on line 3"),
        ("text,label\n", {}, "no rows"),
        ("width,height,label\n0.5,2,1\n", {}, "seems to hold features, and no texts"),
        ("text,label\na,1\n", {"group_column": "user"}, "no columns called 'user'"),
        ("path,label\na.png,1\n", {"image_column": "path"}, "no image preprocessing"),
    ],
)
def test_what_is_unclear_names_the_option(content, options, cause, table):
    with pytest.raises(ValueError, match=cause):
        job(table(content), **options)


@pytest.mark.parametrize(
    "data",
    [
        (["a", "bb", "ccc"], ["good", "none", "good"]),
        [("a", 1), ("bb", 0), ("ccc", 1)],
        [{"text": "a", "label": 1}, {"text": "bb", "label": 0}, {"text": "ccc", "label": 1}],
    ],
)
def test_texts_in_python(data):
    X, y = execute(job(data), None)
    assert (X.logits[:, 0].tolist(), y.tolist()) == ([1, 2, 3], [1, 0, 1])
    assert execute(job(data, no_labels=True), None)[1] is None
    with pytest.raises(ValueError, match="label_column=.* is for tables"):
        job(data, label_column="label")
