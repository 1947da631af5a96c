"""A run says what it read, and records groups and pairs of texts."""

import json
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from PIL import Image
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, default_collate
from typer.testing import CliRunner

import skprobe
from extract import Extractor, extract_activations
from extract.api import execute, plan_job
from extract.cli import app as extract_app
from extract.options import Options
from skprobe.cli import app
from skprobe.messages import CalibrationWarning
from skprobe.reading import reading_rows
from tests import hugging_face, language_models
from tests.commands import write_job
from tests.synthetic import strict_about_warnings, with_provenance

pytestmark = strict_about_warnings("THE NETWORK IS NEAR CHANCE", "No hidden layers", ".*too few", ".*chance")

ROWS = torch.randn(24, 4, generator=torch.Generator().manual_seed(0))
LABELS = [2, 0, 1, 1] * 6
GROUPS = [f"patient {row // 3}" for row in range(24)]
TEXTS = hugging_face.texts(24)
OTHER_TEXTS = hugging_face.texts(24, seed=1)
SENTIMENTS = ["positive", "negative"] * 12


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        return self.head(x)


class Masked(Net):
    def forward(self, x, mask=None):
        return self.head(x if mask is None else x * mask[:, None])


class ByGroup(Net):
    def forward(self, x, group):
        return self.head(x) + group[:, None]


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


HOLDERS = {
    "dataset": lambda data: data,
    "own collate": lambda data: DataLoader(data, 5, collate_fn=lambda batch: default_collate(batch)),
    "stream": Stream,
    "stream of batches": lambda data: DataLoader(Stream(data), 1),
}


def items(form):
    return [form(x, y, row) for row, (x, y) in enumerate(zip(ROWS, LABELS, strict=True))]


def extracted(model, data, out=None, **options):
    options = {"progress": False, "device": "cpu", "batch_size": 5} | options
    return extract_activations(model, data, out, **options)


def read_texts(data, **options):
    return extracted(hugging_face.bert(), data, tokenizer=hugging_face.tokenizer(), **options)


def said(X):
    return dict(reading_rows(X.schema))


def lines_of(text):
    """Return the lines of a command's output, with single spaces."""
    return [" ".join(line.split()) for line in text.splitlines()]


def test_the_block_of_a_table(capsys):
    table = pd.DataFrame({"Review": TEXTS, "a\x1b[2J": 1, "label": SENTIMENTS, "group": GROUPS, "date": "May"})
    X, _ = read_texts(table, progress=True)
    assert capsys.readouterr().err.splitlines()[:8] == [
        "What was read:",
        "  text           the column 'Review'",
        "  labels         the column 'label'",
        "  left out       the columns 'a\\x1b[2J', 'date'",
        "  groups         8, from the column 'group'",
        "  classes        2: 'POSITIVE', 'NEGATIVE'",
        "  class order    from the model's configuration",
        "  preprocessing  texts are tokenised, to at most 32 tokens",
    ]
    stored = json.dumps(X.schema.origin)
    assert TEXTS[0] not in stored
    assert GROUPS[0] not in stored


def test_an_assumed_order_is_called_so_and_progress_false_is_silent(capsys):
    data = (ROWS, ["owl", "cat", "fox"] * 8)
    X, _ = extracted(Net(), data)
    assert capsys.readouterr().err == ""
    assert said(X)["classes"] == "3: 'cat', 'fox', 'owl'"
    assert said(X)["class order"].startswith("assumed, from sorting the labels. If training")
    assert said(X)["input shape"] == "(4,) in the first rows"
    named, _ = extracted(Net(), data, classes=["cat", "fox", "owl"])
    assert said(named)["class order"] == "from the classes that you gave"
    assert named.schema == X.schema


def test_long_lists_and_names_are_cut():
    table = pd.DataFrame({"text": TEXTS, "label": SENTIMENTS, **{"x" * 500 + str(n): 1 for n in range(30)}})
    left_out = said(read_texts(table)[0])["left out"]
    assert left_out.endswith("x7' and 22 more")
    assert len(left_out) < 600


def test_every_run_of_the_command_and_info_show_the_block(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_job(tmp_path, 24)
    (tmp_path / "groups.txt").write_text("\n".join(GROUPS) + "\n\n")
    expected = {"inputs the array 'X'", "labels the array 'y'", "groups 8, from the file 'groups.txt'"}
    command = ["net.py:build", "data.npz", "--groups", "groups.txt", "-o", "out.h5"]
    for flags in (["--dry-run"], [], []):
        result = CliRunner().invoke(extract_app, command + flags)
        assert expected <= set(lines_of(result.stderr))
        assert result.stderr.count("What was read") == 1
    assert "already finished" in result.stderr
    assert skprobe.load_cache("out.h5")[0].groups.tolist() == GROUPS
    assert CliRunner().invoke(app, ["fit", "out.h5", "--method", "temperature", "-o", "c.h5"]).exit_code == 0
    for file in ("out.h5", "c.h5"):
        assert expected <= set(lines_of(CliRunner().invoke(app, ["info", file]).stdout))
        facts = json.loads(CliRunner().invoke(app, ["info", file, "--json"]).stdout)
        assert facts["reading"]["used"]["labels"] == {"kind": "array", "names": ["y"]}


def test_an_extractor_says_it_once(capsys):
    extractor = Extractor(Net(), classes=["owl", "cat", "fox"]).fit(ROWS.numpy())
    assert "classes 3: 'owl', 'cat', 'fox'" in lines_of(capsys.readouterr().err)
    X = clone(extractor).fit(ROWS.numpy()).transform(ROWS.numpy())
    assert capsys.readouterr().err == ""
    assert said(X)["class order"] == "from the classes that you gave"


def test_an_answer_that_is_only_partly_scored_is_shown():
    options = {"prompt": language_models.PROMPT, "tokenizer": language_models.tiny_tokenizer()}
    answers = {"down": "negative", "up": "good film"}
    with warnings.catch_warnings(action="ignore", category=CalibrationWarning):
        X, _ = extracted(language_models.language_model(), language_models.TEXTS, answers=answers, **options)
    assert reading_rows(X.schema)[-2:] == [
        ("answers", "'down' is scored by the token ' negative'"),
        ("", "'up' is scored by the token ' good', which is only the start of 'good film'"),
    ]
    assert said(X)["class order"] == "from the answers that you gave"
    older = reading_rows(with_provenance(X.schema, reading=None))
    assert older[-1][1].startswith("'up' is scored by the first token of 'good film', number ")
    assert "groups" not in dict(older)


# Pairs of texts.


@pytest.mark.parametrize(
    ("columns", "advice"),
    [
        ({"query": "plot", "document": TEXTS}, "text_column='query' and pair_column='document'"),
        ({"text": TEXTS, "hypothesis": OTHER_TEXTS}, "text_column='text' and pair_column='hypothesis'"),
        ({"text": TEXTS, "Antwort": "Das ist nicht wahr."}, "pair_column='Antwort'"),
        ({"text": TEXTS, "b": "这部电影很好看"}, "pair_column='b'"),
    ],
)
def test_a_second_text_that_is_left_out_is_named(columns, advice, tmp_path):
    pd.DataFrame({**columns, "label": SENTIMENTS}).to_csv(tmp_path / "t.csv", index=False)
    with pytest.warns(CalibrationWarning, match=advice):
        read_texts(tmp_path / "t.csv")
    read_texts(tmp_path / "t.csv", text_column=next(iter(columns)))


@pytest.mark.parametrize("form", ["frame", "parquet", "dataset"])
def test_a_second_text_is_found_in_tables_with_types(form, tmp_path):
    data = pd.DataFrame({"text": TEXTS, "vector": [[1.5, 2]] * 24, "reply": OTHER_TEXTS, "label": SENTIMENTS})
    if form == "parquet":
        data.to_parquet(tmp_path / "t.parquet")
        data = tmp_path / "t.parquet"
    elif form == "dataset":
        data = pytest.importorskip("datasets").Dataset.from_dict(data.to_dict("list"))
    with pytest.warns(CalibrationWarning, match="the texts in 'reply' are left out"):
        read_texts(data)


def test_metadata_is_no_second_text():
    metadata = {
        "author": "Ada Lovelace",
        "date": "Mon Apr 06 22:19:45 PDT 2009",
        "url": "https://example.org/a/b/c",
        "tags": [["a long tag", "and one more"]] * 24,
        "answer": 3,
        "meaning": ["it was very good", "it was very bad"] * 12,
    }
    read_texts(pd.DataFrame({"text": TEXTS, "label": SENTIMENTS, **metadata}))


PAIRS = pd.DataFrame({"premise": TEXTS, "hypothesis": OTHER_TEXTS})


@pytest.fixture(scope="module")
def fitted():
    """Return the activations of pairs and of single texts, each with a calibrator that was fitted on them."""
    with warnings.catch_warnings(action="ignore", category=CalibrationWarning):
        both = [read_texts((inputs, SENTIMENTS)) for inputs in (PAIRS, TEXTS)]
        return [(X, skprobe.TemperatureCalibrator().fit(X, y)) for X, y in both]


def test_pairs_and_single_texts_do_not_mix(fitted):
    (pairs, of_pairs), (singles, of_singles) = fitted
    assert said(pairs)["second text"] == "the column 'hypothesis'"
    with pytest.raises(ValueError, match="were pairs of texts, but these are single.*pair_column"):
        of_pairs.predict_proba(singles)
    with pytest.raises(ValueError, match="were single texts, but these are pairs"):
        of_singles.predict_proba(pairs)
    with pytest.raises(ValueError, match="were pairs of texts"):
        read_texts(TEXTS, like=of_pairs)
    as_items, _ = read_texts(list(zip(TEXTS, OTHER_TEXTS, SENTIMENTS, strict=True)))
    assert_allclose(of_pairs.predict_proba(as_items), of_pairs.predict_proba(pairs), atol=1e-5)
    with_provenance(pairs.schema, text_pairs=None).check(singles.schema)  # Version 0.2 did not record it.


def test_pipelines_that_were_fitted_on_pairs_refuse_single_texts(fitted):
    (pairs, of_pairs), (_, of_singles) = fitted
    model = hugging_face.bert()
    tokenizer = hugging_face.tokenizer()
    pipeline = make_pipeline(Extractor(model, tokenizer=tokenizer), skprobe.TemperatureCalibrator())
    with warnings.catch_warnings(action="ignore", category=CalibrationWarning):
        pipeline.fit(PAIRS, SENTIMENTS)
    with pytest.raises(ValueError, match="were pairs of texts"):
        pipeline.predict_proba(TEXTS)
    assert len(pipeline.predict_proba(PAIRS)) == 24

    pair = {"text": TEXTS[0], "text_pair": OTHER_TEXTS[0]}
    served = skprobe.calibrated_pipeline(model, of_pairs, tokenizer=tokenizer, device="cpu")
    assert served(pair)["score"] == pytest.approx(of_pairs.predict_proba(pairs)[0].max(), abs=1e-4)
    with pytest.raises(ValueError, match="fitted on pairs"):
        served(TEXTS[0])
    with pytest.raises(ValueError, match="fitted on single texts"):
        skprobe.calibrated_pipeline(model, of_singles, tokenizer=tokenizer, device="cpu")(pair)


# Items.


@pytest.mark.parametrize("holder", HOLDERS.values(), ids=HOLDERS)
@pytest.mark.parametrize(
    ("form", "options", "where"),
    [
        (lambda x, y, row: {"x": x, "label": y, "group": GROUPS[row], "id": row}, {}, "item['group']"),
        (lambda x, y, row: (x, {"label": y, "group_id": GROUPS[row], "id": row}), {}, "item[1]['group_id']"),
        (lambda x, y, row: (x, y, {"who": GROUPS[row], "id": row}), {"group_column": "who"}, "item[2]['who']"),
    ],
)
def test_the_groups_of_items_are_recorded(form, options, where, holder):
    X, y = extracted(Net(), holder(items(form)), **options)
    assert (X.groups.tolist(), y.tolist()) == (GROUPS, LABELS)
    assert said(X)["groups"] == f"from {where}"
    assert said(X)["left out"].endswith("['id']")


def test_groups_of_items_reach_a_cache_whole_and_are_compared(tmp_path):
    groups = ["é" * 3 * row or "first" for row in range(24)]
    data = items(lambda x, y, row: {"x": x, "label": y, "group": groups[row]})
    for _ in range(2):
        assert extracted(Net(), data, tmp_path / "a.h5")[0].groups.tolist() == groups
    with pytest.raises(FileExistsError):
        extracted(Net(), items(lambda x, y, row: {"x": x, "label": y}), tmp_path / "a.h5")
    data[-1]["group"] = "another"
    with pytest.raises(FileExistsError):
        extracted(Net(), data, tmp_path / "a.h5")


def test_a_cache_from_before_items_had_groups_is_still_finished(tmp_path):
    job = plan_job(Net(), items(lambda x, y, row: {"x": x, "label": y}), Options(progress=False, batch_size=5))
    job.schema = replace(job.schema, provenance=replace(job.schema.provenance, reading=None))
    execute(job, tmp_path / "old.h5")
    with pytest.warns(CalibrationWarning, match="did not record the groups.*force=True"):
        extracted(Net(), items(lambda x, y, row: {"x": x, "label": y, "group": row // 3}), tmp_path / "old.h5")


def test_a_group_that_the_model_takes_is_an_input():
    X, _ = extracted(ByGroup(), items(lambda x, y, row: {"x": x, "label": y, "group": row % 2}))
    assert X.groups is None
    assert said(X)["inputs"] == "item['x'], item['group']"


@pytest.mark.parametrize("holder", HOLDERS.values(), ids=HOLDERS)
@pytest.mark.parametrize("kind", [Net, Masked])
def test_weights_that_start_with_ones_are_left_out(kind, holder):
    X, y = extracted(kind(), holder(items(lambda x, y, row: (x, y, 1.0 if row < 20 else 0.5))))
    assert y.tolist() == LABELS
    assert_allclose(X.logits, Net()(ROWS).detach(), atol=1e-5)
    assert said(X)["left out"] == "item[2]"


@pytest.mark.parametrize("later", [1.0, 2.0, 3])
def test_weights_without_a_fraction_are_left_out_with_a_warning(later):
    with pytest.warns(CalibrationWarning, match="part 2 is 1 in all the first rows"):
        _, y = extracted(Net(), items(lambda x, y, row: (x, y, type(later)(1) if row < 20 else later)))
    assert y.tolist() == LABELS


# The option `groups`.


@pytest.mark.parametrize("holder", HOLDERS.values(), ids=HOLDERS)
def test_groups_are_given_for_any_source_and_counted(holder):
    data = items(lambda x, y, row: {"x": x, "label": y, "group": 0})
    X, _ = extracted(Net(), holder(data), groups=pd.Series(GROUPS, index=range(24, 0, -1)))
    assert X.groups.tolist() == GROUPS
    assert (said(X)["groups"], said(X)["left out"]) == ("8, from the option 'groups'", "item['group']")
    for wrong in (GROUPS[1:], [*GROUPS, "extra"]):
        with pytest.raises(ValueError, match=f"groups= has {len(wrong)} entries"):
            extracted(Net(), holder(data), groups=wrong)


def test_groups_follow_a_sampler_and_texts_that_are_sorted_by_length():
    rows = list(range(23, 3, -1))
    loader = DataLoader(items(lambda x, y, row: (x, y)), 4, sampler=rows)
    assert extracted(Net(), loader, groups=torch.arange(24))[0].groups.tolist() == rows
    assert read_texts(TEXTS, groups=GROUPS)[0].groups.tolist() == GROUPS


@pytest.mark.parametrize(
    ("groups", "cause"),
    [
        ([None, *GROUPS[1:]], "no group for 1 of 24"),
        ([np.nan, *GROUPS[1:]], "no group for 1 of 24"),
        (pd.array([None, *GROUPS[1:]], "string"), "no group for 1 of 24"),
        (np.full(24, np.nan), "no group for 24 of 24"),
        (np.zeros((24, 2)), "one value a row"),
        ("speaker", "is not a file.*group_column"),
    ],
)
def test_bad_groups_are_refused(groups, cause):
    with pytest.raises((ValueError, FileNotFoundError), match=cause):
        extracted(Net(), (ROWS, LABELS), groups=groups)


def test_groups_stay_with_their_images_when_rows_are_skipped_and_mirrored(tmp_path):
    model, processor = hugging_face.vit()
    for name, image in zip("abcd", hugging_face.pictures(4), strict=True):
        image.save(tmp_path / f"{name}.png")
    (tmp_path / "b.png").write_bytes(b"broken")
    options = {"tokenizer": processor, "augment": "mirror", "workers": 0}
    with pytest.warns(CalibrationWarning, match="b.png"):
        X, _ = extracted(model, tmp_path, groups=[5, 6, 7, 5], skip_bad=True, **options)
    assert X.groups.tolist() == [5, 5, 7, 7, 5, 5]

    data = [{"image": Image.new("RGB", (8, 8)), "group": name} for name in "uv"]
    for holder in (list, Stream):
        assert extracted(model, holder(data), **options)[0].groups.tolist() == ["u", "u", "v", "v"]
        assert extracted(model, holder(data), groups=[3, 1], **options)[0].groups.tolist() == [3, 3, 1, 1]


# Folders of Parquet parts.


def test_a_folder_of_parquet_parts_is_a_table(tmp_path):
    table = pd.DataFrame({"text": TEXTS, "label": SENTIMENTS})
    table[:10].to_parquet(tmp_path / "part.2.parquet")
    table[10:].to_parquet(tmp_path / "part.10.parquet")
    (tmp_path / "_SUCCESS").touch()
    assert_allclose(read_texts(tmp_path)[0].logits, read_texts(table)[0].logits)


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["label=a/0.parquet", "label=b/0.parquet"], "Parquet files in subfolders"),
        (["train-0.parquet", "test-0.parquet"], "the splits 'test', 'train'"),
    ],
)
def test_parquet_files_that_are_not_one_table_are_refused(names, cause, tmp_path):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        pd.DataFrame({"text": TEXTS}).to_parquet(tmp_path / name)
    with pytest.raises(ValueError, match=cause):
        read_texts(tmp_path)
