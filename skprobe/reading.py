"""What a run read, and the short block of text that says so.

Extraction and the commands that take score files each fill in a `Reading`, and print `reading_lines`. Provenance
stores the record as its entry `reading`, so that `skprobe info` shows the same block later. The record holds names
and counts, and no inputs. It is never compared.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Self

import numpy as np

from skprobe.common.text_table import text_table
from skprobe.labels.order import OrderSource
from skprobe.messages import counted, listing, option
from skprobe.provenance import JSON, Provenance
from skprobe.schema import Schema
from skprobe.tasks import POSITION_TASKS

NAME_WIDTH = 14  # The values of a block start in the same column, whichever lines it has.
EXTRA_KEYWORDS = "extra keywords"  # The role of the parts of an item that only reach a model's `**kwargs`.

_TITLE = "What was read:"
_MAX_LISTED = 8
_MAX_NAME_LENGTH = 60
# These orders are assumptions about how the model was trained, so their line says how to correct them.
_ASSUMED_ORDERS = (OrderSource.DATASET, OrderSource.SORTED_LABELS)


@dataclass(frozen=True)
class Parts:
    """Some parts of the user's data, by name.

    `kind` is a noun, such as "column", "array", "subfolder" or "file". Without one, each name is Python code that
    explains itself, such as "item[1]".
    """

    kind: str | None
    names: list[str]

    def __str__(self) -> str:
        if self.kind is None:
            return _joined([_shortened(name) for name in self.names])
        noun = self.kind if len(self.names) == 1 else f"{self.kind}s"
        return f"the {noun} {_quoted(self.names)}"


@dataclass(frozen=True)
class Answer:
    """The word that stands for a class of a prompted model, and the text of the one token that is scored for it."""

    class_name: str
    word: str
    token: str

    @property
    def is_whole(self) -> bool:
        """Whether the token is all of the word. A tokenizer may add a space, or change the letter case."""
        return self.token.strip().casefold() == self.word.strip().casefold()

    def __str__(self) -> str:
        text = f"{_quoted([self.class_name])} is scored by the token {_quoted([self.token])}"
        if self.is_whole:
            return text
        if self.word == self.class_name:
            return f"{text}, which is only its start"
        return f"{text}, which is only the start of {_quoted([self.word])}"


@dataclass(frozen=True)
class Reading:
    """What one run took from the user's data, beyond what its schema records."""

    # The parts of the data for each role, such as "text", "second text", "scores", "labels" or "groups".
    used: dict[str, Parts] = field(default_factory=dict)
    left_out: Parts | None = None
    n_groups: int | None = None  # This is None if there are no groups, or if only reading every row would tell.
    class_order: str | None = None  # The name of an `OrderSource`.
    preprocessing_set_by: list[str] = field(default_factory=list)  # The options or files that chose the image steps.
    answers: list[Answer] = field(default_factory=list)
    n_unknown: int | None = None  # The number of rows of no class, if they were counted.
    label_form: str | None = None  # How many labels a row were written, and how many are missing.

    @classmethod
    def from_provenance(cls, provenance: Provenance) -> Self | None:
        """Return the stored record, or None if there is none, as in the files of 0.1 and 0.2."""
        stored = provenance.reading
        if stored is None:
            return None
        left_out = stored["left_out"]
        return cls(
            used={role: Parts(parts["kind"], parts["names"]) for role, parts in stored["used"].items()},
            left_out=None if left_out is None else Parts(left_out["kind"], left_out["names"]),
            n_groups=stored["n_groups"],
            class_order=stored["class_order"],
            preprocessing_set_by=stored["preprocessing_set_by"],
            answers=[Answer(each["class_name"], each["word"], each["token"]) for each in stored["answers"]],
            n_unknown=stored.get("n_unknown"),
            label_form=stored.get("label_form"),
        )

    def to_json(self) -> JSON:
        """Return the record as files store it."""
        return asdict(self)

    def recorded_in(self, schema: Schema) -> Schema:
        """Return the schema with this record in its provenance."""
        return replace(schema, provenance=replace(schema.provenance, reading=self.to_json()))


def count_groups(groups: np.ndarray | None) -> int | None:
    """Return the number of different groups, or None if there are no groups."""
    return None if groups is None else len(set(groups.tolist()))


def reading_lines(schema: Schema, title: str = _TITLE) -> list[str]:
    """Return the block that a run prints."""
    return block_lines(reading_rows(schema), title)


def block_lines(rows: Sequence[Sequence[str]], title: str = _TITLE) -> list[str]:
    """Line up the result of `reading_rows` under a title. Control characters in the user's names are spelled out."""
    lines = text_table(rows, "<<", least=[NAME_WIDTH], gap=" ")
    return [title, *(f"  {line}" for line in lines)]


def reading_rows(schema: Schema, n_groups: int | None = None) -> list[tuple[str, str]]:
    """Return the name and the text of each line of the block. What the schema does not record has no line.

    `n_groups` is for a caller that has counted the groups of the finished rows.
    """
    provenance = schema.provenance
    recorded = Reading.from_provenance(provenance)
    reading = recorded or Reading()
    rows = [(role, _role_text(role, parts)) for role, parts in reading.used.items() if role != "groups"]
    if recorded is None and provenance.score_columns:
        rows.append(("scores", f"the columns for {_quoted(provenance.score_columns)}"))
    if reading.label_form is not None:
        rows.append(("labels are", reading.label_form))
    if reading.left_out is not None:
        rows.append(("left out", str(reading.left_out)))
    if provenance.task in POSITION_TASKS and recorded is not None and "groups" not in reading.used:
        rows.append(("groups", "each input is a group"))
    elif recorded is not None or n_groups is not None:
        rows.append(("groups", _groups_text(reading.used.get("groups"), n_groups or reading.n_groups)))
    rows += _class_rows(schema, reading)
    if provenance.unknown is not None:
        rows.append(("unknown", _unknown_text(provenance.unknown, reading.n_unknown)))
    rows += _preprocessing_rows(provenance, reading)
    rows += _answer_rows(provenance, reading)
    rows += _response_rows(provenance, reading)
    return rows


def _role_text(role: str, parts: Parts) -> str:
    if role == EXTRA_KEYWORDS:
        return f"{parts}: not among the model's named arguments, so passed to its **kwargs, which may ignore them"
    return str(parts)


def _groups_text(parts: Parts | None, n_groups: int | None) -> str:
    if parts is None:
        return "none" if n_groups is None else f"{n_groups:,}"
    if n_groups is None:
        return f"from {parts}"
    return f"{n_groups:,}, from {parts}"


def _unknown_text(unknown: str | int, n_rows: int | None) -> str:
    rows = "the rows" if n_rows is None else counted(n_rows)
    return f"{rows} of no class, labelled {_quoted([unknown])}"


def _class_rows(schema: Schema, reading: Reading) -> list[tuple[str, str]]:
    """Return the lines that list the classes in the order of the logits, and say where that order came from."""
    if schema.n_classes is None:
        return []
    count = f"{schema.n_classes:,}"
    kept = schema.provenance.kept_classes
    if kept is not None:
        count += f" of the network's {kept['of']:,}"
    rows = [("classes", f"{count}: {_quoted(schema.class_names)}" if schema.class_names else count)]

    if schema.task == "responses":  # The task itself sets the order.
        return rows
    source = OrderSource.__members__.get(reading.class_order or "")
    if source in _ASSUMED_ORDERS:
        remedy = f"If training used another order, give it with {option('classes')}"
        rows.append(("class order", f"assumed, from {source.value}. {remedy}"))
    elif source is not None:
        rows.append(("class order", f"from {source.value}"))
    return rows


def _preprocessing_rows(provenance: Provenance, reading: Reading) -> list[tuple[str, str]]:
    """Return the lines that say how the inputs are prepared, and the shape of those that are not texts."""
    record = provenance.preprocessing or {}
    if not record and not provenance.is_extracted:
        return []
    text = provenance.describe_preprocessing()
    if provenance.text_pairs:
        text = f"pairs of {text}" if text.startswith("texts") else f"{text}; each row is a pair of texts"
    if reading.preprocessing_set_by:
        text += f". Set by {', '.join(reading.preprocessing_set_by)}"
    rows = [("preprocessing", text)]
    if provenance.task == "tokens" and record.get("max_length"):
        rows.append(("rows", "each word's first token. A longer text is read whole, in overlapping windows"))

    are_texts = "max_length" in record or provenance.text_pairs is not None
    if provenance.inputs and not are_texts:
        shapes = [f"{entry['name'] or ''} {tuple(entry['shape'])}".lstrip() for entry in provenance.inputs]
        rows.append(("input shape", f"{_joined(shapes)} in the first rows"))
    return rows


def _answer_rows(provenance: Provenance, reading: Reading) -> list[tuple[str, str]]:
    """Return a line for each answer. If there are too many, those that are only partly scored come first."""
    if provenance.prompt is None:
        return []
    if reading.answers:
        answers = reading.answers
        if len(answers) > _MAX_LISTED:
            answers = sorted(answers, key=lambda answer: answer.is_whole)
        texts = [str(answer) for answer in answers]
    else:  # Older files record only the number of each token.
        pairs = zip(provenance.prompt["answers"].items(), provenance.prompt["answer_tokens"], strict=True)
        texts = [
            f"{_quoted([name])} is scored by the first token of {_quoted([word])}, number {token}"
            for (name, word), token in pairs
        ]
    if len(texts) > _MAX_LISTED:
        texts[_MAX_LISTED:] = [_more_answers_text(len(texts) - _MAX_LISTED, reading.answers)]
    return [("" if index else "answers", text) for index, text in enumerate(texts)]


def _response_rows(provenance: Provenance, reading: Reading) -> list[tuple[str, str]]:
    """Return the lines that say who wrote the responses, how they are labelled, and what ends one."""
    if provenance.prompt is None or provenance.task != "responses":
        return []
    rows = []
    responses = provenance.responses
    if responses is not None and responses["column"] is None and responses["generate"] is not None:
        limit = counted(responses["generate"], "token")
        rows.append(("responses", f"written by the model, greedily, in at most {limit}"))
    if "references" in reading.used:
        rows.append(("labels", "right if the response holds the words of its reference, in their order"))
    end = provenance.prompt["response_end"]
    name = "a new line" if end == "\n" else f"the token {_quoted([end])}"
    return [*rows, ("response end", f"{name}, which is scored with the response. Only the prompt's fields are cut")]


def _more_answers_text(n_more: int, answers: list[Answer]) -> str:
    n_partial = sum(not answer.is_whole for answer in answers)
    if n_partial <= _MAX_LISTED:
        return f"and {n_more:,} more"
    return f"and {n_more:,} more, {n_partial - _MAX_LISTED:,} of them by only their start"


def _quoted(names: Sequence[object]) -> str:
    """List the first few names in quotes, so that spaces and unprintable characters show."""
    return listing((_shortened(name) if isinstance(name, str) else name for name in names), _MAX_LISTED)


def _joined(texts: list[str]) -> str:
    """List the first few texts as they are."""
    shown = ", ".join(texts[:_MAX_LISTED])
    if len(texts) <= _MAX_LISTED:
        return shown
    return f"{shown} and {len(texts) - _MAX_LISTED:,} more"


def _shortened(name: str) -> str:
    """Cut the middle out of a long name, since names often differ only at their ends."""
    if len(name) <= _MAX_NAME_LENGTH:
        return str(name)
    half = _MAX_NAME_LENGTH // 2
    return f"{name[:half]}...{name[-half:]}"
