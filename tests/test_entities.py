"""Entities from tags, in each scheme, and the words of a raw text."""

import numpy as np
import pytest

from skprobe.labels.entities import Entity, are_entity_tags, find_entities, rewritten, scheme_of_texts
from skprobe.preprocessing.words import _windows, word_spans

ENTITIES = [Entity("PER", 0, 3), Entity("PER", 3, 4), Entity("LOC", 4, 6), Entity("LOC", 7, 8)]
SCHEMES = {
    "BIO": "B-PER I-PER I-PER B-PER B-LOC I-LOC O B-LOC",
    "IOB1": "I-PER I-PER I-PER B-PER I-LOC I-LOC O I-LOC",
    "BIOES": "B-PER I-PER E-PER S-PER B-LOC E-LOC O S-LOC",
    "BILOU": "B-PER I-PER L-PER U-PER B-LOC L-LOC O U-LOC",
}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_scheme_is_read_and_written(scheme):
    tags = SCHEMES[scheme].split()
    assert find_entities(tags) == ENTITIES
    assert scheme_of_texts([tags]) == scheme
    for other in SCHEMES.values():
        assert rewritten(other.split(), tags, scheme) == tags


def test_tags_without_marks_and_several_texts():
    found = find_entities(["PER", "PER", "PER", "O", "LOC"], texts=[0, 0, 1, 1, 1])
    assert found == [Entity("PER", 0, 2), Entity("PER", 2, 3), Entity("LOC", 4, 5)]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("O B-PER I-PER [PAD]", True),
        ("O PER-B PER-I", True),
        ("O PER LOC", True),
        ("B I", True),
        ("NOUN VERB ADJ X", False),
        ("N V O S L U E A", False),  # These are the parts of speech of tweets, where O is a pronoun.
        ("0 1 2", False),
    ],
)
def test_which_classes_mark_entities(names, expected):
    assert are_entity_tags(names.split()) == expected


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("(Mail a.b@example.org, O'Brien's 1,000.50!)", "( Mail a.b@example.org , O'Brien 's 1,000.50 ! )"),
        ("l'Italie,Rome\n\tit's", "l' Italie , Rome it 's"),
        ("在北京ok", "在 北 京 ok"),
        ("दिल्ली में।", "दिल्ली में ।"),
    ],
)
def test_the_words_of_a_raw_text(text, words):
    assert [text[start:stop] for start, stop in word_spans(text)] == words.split()


def test_windows_read_every_word_once_and_fit():
    random = np.random.default_rng(0)
    for room in range(1, 40):
        pieces = [[word, *[-1] * random.integers(min(room, 6))] for word in range(60)]
        windows = _windows(pieces, room)
        assert [window.token_ids[index] for window in windows for index in window.first_pieces] == list(range(60))
        assert [word for window in windows for word in window.words] == list(range(60))
        assert max(len(window.token_ids) for window in windows) <= room
