"""Decide which column of a table of inputs has which role: as the options say, or else by the column's usual name.

A role is "text", "pair", "image", "label", "group", "id", "response", "reference", or a field of the prompt, which is
written as "{name}".
"""

import re
from dataclasses import replace

from extract.options import Options
from skprobe.common.numbers import parse_number
from skprobe.files.roles import INPUT_ROLES, RESPONSE_LABELS, Tiers, find_named, find_usual, names_in
from skprobe.files.tables import Table
from skprobe.files.tables.typed import TypedTable
from skprobe.images.decoding import has_image_suffix
from skprobe.labels.matching import normalised
from skprobe.messages import listing, option, warn

Roles = dict[str, int]  # The index of the column that has each role.

_USUAL_PAIRS: Tiers = [
    ("sentence1", "sentence2"),
    ("sentence_1", "sentence_2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("text", "text_pair"),
]


# A column of one of these names is half of a pair even if its texts are short.
_HALVES_OF_PAIRS = {*names_in(_USUAL_PAIRS), "query", "answer", "claim", "context", "passage", "prompt", "response"}
_MIN_WORDS = 3  # Names, dates and categories are usually shorter than this.
# A word has two or more letters. In Chinese, Japanese and Thai, which have no spaces, two characters count as one.
_WORD = re.compile(r"[\u0e00-\u0e7f\u3040-\u30ff\u4e00-\u9fff]{2}|(?<!\S)[^\W\d_]{2,}(?=[\s.,;:!?']|$)")
_SAMPLE_ROWS = 64
_SAMPLE_COLUMNS = 32


def field_role(field: str) -> str:
    """Return the role of the column that fills a field of the prompt."""
    return "{" + field + "}"


def is_text_role(role: str) -> bool:
    """Tell whether the column of this role holds running text, which may be long."""
    return role in ("text", "pair", "response", "reference") or role.startswith("{")


def column_option(role: str) -> str:
    """Spell the option that names the column of a role."""
    return option(f"{role}_column")


def expected_names(options: Options) -> list[str]:
    """Return the column names that a header is likely to hold. They help to tell it from a title above it."""
    return [*names_in(*INPUT_ROLES.values(), _USUAL_PAIRS), *_named_by_options(options).values()]


def assign_columns(table: Table, kind: str, options: Options, fields: list[str]) -> Roles:
    """Return the column of each role that the table has.

    The inputs are the prompt's `fields` if there are any. Otherwise they are in the column of the role `kind`, which
    is "text" or "image".
    """
    roles = {role: find_named(table, name, column_option(role)) for role, name in _named_by_options(options).items()}
    input_role = kind
    if fields:
        roles |= _field_columns(table, fields, roles, options)
        input_role = field_role(fields[0])
    elif kind == "text" and "text" not in roles and "pair" not in roles:
        roles |= _usual_pair(table, roles)

    for role in (input_role, "label", "group", "id"):
        if role in roles or (role == "label" and options.no_labels):
            continue
        index = find_usual(table, role, INPUT_ROLES[role], roles.values(), column_option(role))
        if index is not None:
            roles[role] = index

    unused = [index for index in range(len(table.header)) if index not in roles.values()]
    if input_role not in roles:
        # The only column left must hold the inputs, unless the header may really be the first row of data.
        if len(unused) != 1 or not isinstance(table, TypedTable):
            raise _no_input_column(table, kind, unused)
        roles[input_role] = unused.pop()
    if not options.no_labels:
        _check_has_labels(table, roles, f" If each label has a column of its own, pass {option('task', 'multilabel')}.")
    return roles


def _check_has_labels(table: Table, roles: Roles, more_advice: str) -> None:
    """Refuse a table that has no column of labels, if it has other columns that might be one."""
    unused = [index for index in range(len(table.header)) if index not in roles.values()]
    if "label" not in roles and unused:
        raise ValueError(
            f"{table.path} has no label column by a usual name; its other columns are "
            f"{listing(table.names(unused), 20)}. Name one with {column_option('label')}, or pass "
            f"{option('no_labels', True)}.{more_advice}"
        )


def assign_response_columns(table: Table, options: Options, fields: list[str], are_generated: bool) -> Roles:
    """Return the column of each role in a table of prompts. Unless the responses `are_generated`, it has them too."""
    has_references = options.reference_column is not None
    if has_references and (options.label_column is not None or options.no_labels):
        raise ValueError(
            f"{column_option('reference')} labels the responses. Give the table with no other labels, and drop "
            f"{column_option('label')} and {option('no_labels', True)}."
        )
    if not are_generated and options.response_column is None:
        options = replace(options, response_column=_response_column(table, options))
    # Labels in the table cannot be those of responses that are still to be written.
    needs_labels = not (are_generated or has_references or options.no_labels)
    if options.label_column is None:
        # Beside responses, a column such as "target" usually holds the right answers, so it is not taken for labels.
        usual = [*RESPONSE_LABELS, ("label", "labels")]
        index = find_usual(table, "label", usual, (), column_option("label")) if needs_labels else None
        name = None if index is None else table.header[index]
        options = replace(options, label_column=name, no_labels=name is None)
    roles = assign_columns(table, "text", options, fields)
    if needs_labels:
        _check_has_labels(table, roles, f" If one holds the right answers, name it with {column_option('reference')}.")
    in_prompt = [roles[field_role(field)] for field in fields]
    for role in ("response", "reference"):
        if roles.get(role) in in_prompt:
            raise ValueError(
                f"The prompt holds the column of {role}s, {table.header[roles[role]]!r}, which would give the answer "
                "away. Take that field out. A response is put after the prompt without one."
            )
    return roles


def _response_column(table: Table, options: Options) -> str:
    """Return the name of the column of responses, for options that name none: that of `like`, or else "response"."""
    recorded = None if options.earlier is None else options.earlier.schema.provenance.responses
    name = "response"
    if recorded is not None and recorded["column"] is not None:
        name = recorded["column"]
    if not table.find([name]):
        raise ValueError(
            f"{table.path} has no column called {name!r}: it has {listing(table.header, 20)}. Name the column of "
            f"responses with {column_option('response')}, or let the model write them with {option('generate')}."
        )
    return name


def warn_of_second_text(table: Table, roles: Roles, left_out: list[int], labels: list[str] | None) -> None:
    """Warn if a column that is left out seems to hold the other text of a pair, judging by the first rows."""
    try:
        first_cells = table.first_texts(left_out[:_SAMPLE_COLUMNS], _SAMPLE_ROWS)
    except Exception:  # A column that is not needed may be damaged or huge, and must not stop the run.
        return
    found = [index for index, cells in first_cells.items() if _looks_like_texts(table.header[index], cells, labels)]
    if not found:
        return
    text = table.header[roles["text"]]
    first, second = table.names(sorted([roles["text"], found[0]]))
    warn(
        f"The model reads only the column {text!r}, and the texts in {listing(table.names(found))} are left out. If "
        f"it takes pairs of texts, name both in its order, as in {option('text_column', first)} and "
        f"{option('pair_column', second)}. If it takes one text, {option('text_column', text)} ends this warning."
    )


def _looks_like_texts(name: str, cells: list[str], labels: list[str] | None) -> bool:
    """Tell whether most cells hold running text. A column that only spells out the labels does not count."""
    if labels is not None and _spells_labels(name, cells, labels[: len(cells)]):
        return False
    min_words = 1 if normalised(name) in map(normalised, _HALVES_OF_PAIRS) else _MIN_WORDS
    n_texts = 0
    for cell in cells:
        is_nested = cell.startswith(("{", "["))  # A table shows lists and dicts as JSON.
        start = cell[:200]
        n_words = len(_WORD.findall(start))
        if not is_nested and n_words >= min_words and n_words > len(start.split()) / 2:
            n_texts += 1
    return n_texts > len(cells) / 2


def _spells_labels(name: str, cells: list[str], labels: list[str]) -> bool:
    """Tell whether a column has one text for each label. Rows that all differ or all agree show that only by name."""
    n_labels = len(set(labels))
    is_one_to_one = len(set(cells)) == n_labels == len(set(zip(cells, labels, strict=True)))
    return is_one_to_one and (1 < n_labels < len(labels) or "label" in name.lower())


def _named_by_options(options: Options) -> dict[str, str]:
    """Return the column name that the options give for each role."""
    given = {role: getattr(options, f"{role}_column") for role in (*INPUT_ROLES, "pair", "response", "reference")}
    return {role: name for role, name in given.items() if name is not None}


def _usual_pair(table: Table, taken: Roles) -> Roles:
    """Return the roles "text" and "pair" if two free columns have the usual names of a pair of texts."""
    pairs = []
    for first_name, second_name in _USUAL_PAIRS:
        indices = table.find([first_name]) + table.find([second_name])
        if len(indices) > 1 and set(indices).isdisjoint(taken.values()):
            pairs.append(indices)
    if not pairs:
        return {}
    candidates = set(table.find(INPUT_ROLES["text"][0])).union(*pairs)
    if len(candidates) > 2:
        names = table.names(sorted(candidates))
        raise ValueError(
            f"{table.path} has several columns that may hold the texts: {listing(names)}. Choose with "
            f"{column_option('text')} and, for pairs, {column_option('pair')}."
        )
    text, pair = pairs[0]
    return {"text": text, "pair": pair}


def _field_columns(table: Table, fields: list[str], named: Roles, options: Options) -> Roles:
    """Return the column of each field of the prompt. `named` holds the roles that the options gave."""
    if "pair" in named or ("text" in named and "text" not in fields):
        raise ValueError(
            f"The prompt's fields name its columns. Drop {column_option('text')} and {column_option('pair')}."
        )
    roles = {field_role(field): _field_column(table, field, named) for field in fields}
    label_columns = [named["label"]] if "label" in named else table.find(["label", "labels"])
    labels_in_prompt = [index for index in label_columns if index in roles.values()]
    if labels_in_prompt and not options.no_labels:
        raise ValueError(
            f"The prompt holds the column of labels, {table.header[labels_in_prompt[0]]!r}, which would give the "
            f"answer away. Take that field out, or name the labels with {column_option('label')}."
        )
    return roles


def _field_column(table: Table, field: str, named: Roles) -> int:
    """Return the column that has a field's name. The field {text} also stands for the table's column of texts."""
    if field == "text" and "text" in named:
        return named["text"]
    if normalised(field) == "text" and not table.find([field]):
        usual = find_usual(table, "text", INPUT_ROLES["text"], named.values(), column_option("text"))
        if usual is not None:
            return usual
    return find_named(table, field, f"the prompt's field {field_role(field)}")


def _no_input_column(table: Table, kind: str, unused: list[int]) -> ValueError:
    """Return the error for a table whose inputs were not found. Its first row shows whether it has any."""
    first_row = None
    if unused:
        first_row = next((cells for _, cells in table.rows(unused)), None)
    header = listing(table.header, 20)
    if first_row is None or any(_may_be_input(cell, kind) for cell in first_row):
        return ValueError(
            f"{table.path} has no {kind} column by a usual name: its header is {header}. Name it with "
            f"{column_option(kind)}. If that line is data, add a header above it."
        )
    inputs = "texts" if kind == "text" else "paths of images"
    return ValueError(
        f"{table.path} seems to hold features, and no {inputs}: its columns are {header}. A table is read only as "
        "texts or as paths of images. Give features as an array, an .npz file or a Dataset, as docs/recipes.md shows. "
        f"If a column does hold {inputs}, name it with {column_option(kind)}."
    )


def _may_be_input(cell: str, kind: str) -> bool:
    if kind == "text":
        return parse_number(cell) is None
    return has_image_suffix(cell) or "/" in cell or "\\" in cell
