"""The guide to taggers, run as it is written, but for a tiny model in place of the one that it names."""

from pathlib import Path

import pytest

from tests import hugging_face as hf
from tests.manual.pages import read, run_page
from tests.taggers import TAG_OF, tagged_texts, trained_tagger


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")
def test_the_guide(tmp_path, monkeypatch):
    page = read("docs/guides/tokens.md")
    monkeypatch.chdir(tmp_path)
    texts, _ = tagged_texts(300, most_words=7)
    sentences = ["".join(f"{word} {TAG_OF.get(word, 'O')}\n" for word in words) for words in texts]
    Path("holdout.conll").write_text("\n".join(sentences))
    names = run_page(page.replace("dslim/bert-base-NER", hf.saved("tiny", *trained_tagger())))
    assert [(entry["entity_group"], entry["word"]) for entry in names["entities"]] == [
        ("PER", "Ada King"),
        ("LOC", "Rome"),
    ]
    assert [entry["entity"] for entry in names["tags"]] == ["B-PER", "I-PER", "O", "O", "B-LOC", "O"]
    assert names["redacted"] == "[NAME] is in Rome."
