"""A table whose columns fill the fields of a prompt."""

import dataclasses
import json
from dataclasses import dataclass

import torch

from extract.options import Options
from extract.sources.texts import TextSource
from skprobe.files.roles import INPUT_ROLES, find_named, find_usual
from skprobe.files.tables import Table, folded
from skprobe.network.loading import LoadedModel
from skprobe.network.loading.prompts import Prompter


def prompt_fields(model: LoadedModel) -> list[str]:
    return model.tokenize.template.fields if isinstance(model.tokenize, Prompter) else []


def field_role(field: str) -> str:
    """A field's key among the roles of a table's columns."""
    return f"{{{field}}}"


def field_columns(table: Table, fields: list[str], named: dict[str, int], options: Options) -> dict[str, int]:
    """The column of each field. `named` holds the roles that the options gave."""
    if "pair" in named or ("text" in named and "text" not in fields):
        raise ValueError("The prompt's fields name its columns. Drop --text-column and --pair-column.")
    columns = {field_role(field): _column(table, field, named) for field in fields}
    labels = [named["label"]] if "label" in named else table.find(["label", "labels"])
    if not options.no_labels and (shown := set(labels) & set(columns.values())):
        raise ValueError(
            f"The prompt holds the column of labels, {table.header[shown.pop()]!r}, which would give the answer "
            "away. Take that field out, or name the labels with --label-column (label_column=)."
        )
    return columns


def _column(table: Table, field: str, named: dict[str, int]) -> int:
    if field == "text" and "text" in named:
        return named["text"]
    if folded(field) == "text" and not table.find([field]):
        usual = find_usual(table, "text", INPUT_ROLES["text"], named.values(), "--text-column (text_column=)")
        if usual is not None:
            return usual
    return find_named(table, field, f"the prompt's field {field_role(field)}")


def prompt_source(cells: dict[str, list[str]], model: LoadedModel, options: Options) -> TextSource:
    """Each row's cells go as one text, so that prompts are finished only as their batch is read."""
    assert isinstance(model.tokenize, Prompter)
    rows = zip(*(cells[field_role(field)] for field in prompt_fields(model)), strict=True)
    texts = [json.dumps(row, ensure_ascii=False) for row in rows]
    return TextSource(
        texts,
        None,
        dataclasses.replace(model, tokenize=_PackedRows(model.tokenize), preprocessing=model.preprocessing),
        options,
    )


@dataclass(frozen=True)
class _PackedRows:
    prompter: Prompter

    def __call__(self, texts: list[str], pairs: list[str] | None = None) -> dict[str, torch.Tensor]:
        fields = self.prompter.template.fields
        return self.prompter.batch([dict(zip(fields, json.loads(text), strict=True)) for text in texts])
