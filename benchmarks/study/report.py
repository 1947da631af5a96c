"""Write the tables and figures of whatever has finished, and refresh a page that quotes them."""

import re
from pathlib import Path

from benchmarks.study import figures
from benchmarks.study.results import gather
from benchmarks.study.storage import StudyError, atomic, write_text
from benchmarks.study.tables import METRIC_TITLES, tables

_TABLE = re.compile(r"<!-- table (\S+) -->\n.*?<!-- end -->", re.DOTALL)
_IMAGE = re.compile(r"\]\(([^)\s]*study-[^)\s]+\.png)\)")
_LONG_TABLES = """# The study's tables

Every method and metric of [the study]({page}), as mean ± standard deviation over repeats.
`python -m benchmarks.study` writes this page with `--publish`, so do not edit it.
"""


def write_report(out: Path, page: Path | None = None) -> None:
    pairs = gather(out)
    if not pairs:
        raise StudyError(f"{out} has no run with its baselines finished, so there is nothing to report.")
    found = tables(pairs)
    marked = {name: f"<!-- table {name} -->\n\n{table}\n\n<!-- end -->" for name, table in found.items()}
    write_text(out / "tables.md", "\n\n".join(marked.values()) + "\n")
    figures.draw(pairs, out / "figures")
    if page is not None:
        _publish(marked, out / "figures", page)
        _write_long_tables(found, page)


def _write_long_tables(found: dict[str, str], page: Path) -> None:
    """Those of one metric each, in a file beside the page: study-tables.md for study.md."""
    long = [table for name, table in found.items() if name.rpartition("-")[2] in METRIC_TITLES]
    text = _LONG_TABLES.format(page=page.name) + "".join(f"\n{table}\n" for table in long)
    write_text(page.with_stem(f"{page.stem}-tables"), text)


def _publish(marked: dict[str, str], drawn: Path, page: Path) -> None:
    text = page.read_text(encoding="utf-8")
    images = {page.parent / link: drawn / Path(link).name for link in _IMAGE.findall(text)}
    missing = [name for name in _TABLE.findall(text) if name not in marked]
    missing += [source.name for source in images.values() if not source.exists()]
    if missing:
        raise StudyError(f"{page} quotes what this study lacks, so it is unchanged: {', '.join(missing)}.")
    write_text(page, _TABLE.sub(lambda match: marked[match[1]], text))
    for target, source in images.items():
        with atomic(target) as file:
            file.write(source.read_bytes())
