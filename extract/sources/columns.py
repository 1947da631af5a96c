"""Which column of a table holds what: as the options say, or else by its usual name."""

from extract.options import Options
from extract.sources.prompts import field_columns, field_role
from skprobe.files.roles import INPUT_ROLES, Tiers, find_named, find_usual, names_in
from skprobe.files.tables import Table
from skprobe.files.tables.typed import TypedTable
from skprobe.messages import listing

_PAIRS: Tiers = [
    ("sentence1", "sentence2"),
    ("sentence_1", "sentence_2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("text", "text_pair"),
]


def named_columns(options: Options) -> dict[str, str]:
    given = {role: getattr(options, f"{role}_column") for role in (*INPUT_ROLES, "pair")}
    return {role: name for role, name in given.items() if name is not None}


def expected_names(options: Options) -> list[str]:
    return [*names_in(*INPUT_ROLES.values(), _PAIRS), *named_columns(options).values()]


def assign_columns(table: Table, kind: str, options: Options, fields: list[str]) -> dict[str, int]:
    """The column of each role that the table has. The inputs are a prompt's `fields`, or else "text" or "image"."""
    roles = {role: find_named(table, name, _flag(role)) for role, name in named_columns(options).items()}
    if fields:
        roles |= field_columns(table, fields, roles, options)
        kind = field_role(fields[0])
    if kind == "text" and not {"text", "pair"} & set(roles):
        roles |= _pair(table, roles)
    for role in (kind, "group", "id") if options.no_labels else (kind, "label", "group", "id"):
        if role in roles:
            continue
        place = find_usual(table, role, INPUT_ROLES[role], roles.values(), _flag(role))
        if place is not None:
            roles[role] = place
    others = [place for place in range(len(table.header)) if place not in roles.values()]
    if kind not in roles and len(others) == 1 and isinstance(table, TypedTable):  # Its header cannot be a row.
        roles[kind] = others[0]
    if kind not in roles:
        raise ValueError(
            f"{table.path} has no {kind} column by a usual name: its header is {listing(table.header, 20)}. "
            f"Name it with {_flag(kind)}. If that line is data, add a header above it."
        )
    unused = [name for place, name in enumerate(table.header) if place not in roles.values()]
    if "label" not in roles and unused and not options.no_labels:
        raise ValueError(
            f"{table.path} has no label column by a usual name; its other columns are {listing(unused, 20)}. "
            f"Name one with {_flag('label')}, or pass --no-labels (no_labels=True)."
        )
    return roles


def _pair(table: Table, taken: dict[str, int]) -> dict[str, int]:
    found = [[place for name in pair for place in table.find([name])] for pair in _PAIRS]
    pairs = [places for places in found if len(places) > 1 and not set(places) & set(taken.values())]
    if not pairs:
        return {}
    candidates = {place for places in pairs for place in places} | set(table.find(INPUT_ROLES["text"][0]))
    if len(candidates) > 2:
        raise ValueError(
            f"{table.path} has several columns that may hold the texts: "
            f"{listing(table.header[place] for place in sorted(candidates))}. Choose with {_flag('text')} and, "
            f"for pairs, {_flag('pair')}."
        )
    return {"text": pairs[0][0], "pair": pairs[0][1]}


def _flag(role: str) -> str:
    return f"--{role}-column ({role}_column=)"
