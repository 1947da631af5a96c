"""Run the probe scaling paper's study. The same command again resumes it."""

import argparse
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from benchmarks.study import data, imagenet, methods, runs
from benchmarks.study.report import write_report
from benchmarks.study.scales import SCALES, VARIANTS, Scale
from benchmarks.study.storage import StudyError, pin_settings

Task = tuple[Path, Callable[[], None]]  # A run's folder, and what completes it.

log = logging.getLogger(__name__)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _parser()
    args = parser.parse_args(arguments)
    if args.imagenet_c and not args.imagenet:
        parser.error("--imagenet-c needs --imagenet, whose clean images fit the methods")
    if args.publish and not args.publish.is_file():
        parser.error(f"there is no page {args.publish}")
    args.out = args.out or Path("out/study") / args.scale
    # Flattened, ResNet-50's blocks take 11 MB for each ImageNet image.
    args.groups = [*(args.groups or (("baselines", "probe") if args.imagenet else methods.GROUPS)), *args.redo]
    logging.basicConfig(format="%(message)s")
    logging.getLogger("benchmarks.study").setLevel(logging.INFO)
    args.out.mkdir(parents=True, exist_ok=True)
    try:
        if not args.report_only:
            with FileLock(args.out / "study.lock", timeout=0):
                _run(args)
        write_report(args.out, args.publish)
    except Timeout:
        parser.exit(1, f"Another study is writing to {args.out}. Wait for it, or give another --out.\n")
    except StudyError as error:
        parser.exit(1, f"{error}\n")
    log.info("Wrote %s and %s", args.out / "tables.md", args.out / "figures")


def _run(args: argparse.Namespace) -> None:
    given = {"datasets": args.datasets, "networks": args.networks, "train_rows": args.train_rows}
    given |= {"repeats": args.repeats, "mc_repeats": args.repeats}
    scale = replace(SCALES[args.scale], **{name: value for name, value in given.items() if value})
    tasks = list(_imagenet_tasks(args, scale) if args.imagenet else _training_tasks(args, scale))
    # All old results go before any new one comes, so an interrupted redo never leaves a mixture.
    for folder, _ in tasks:
        methods.forget(folder, args.redo)
    for folder, complete in tasks:
        if methods.pending(folder, args.groups):
            log.info("%s", folder.relative_to(args.out))
            complete()


def _training_tasks(args: argparse.Namespace, scale: Scale) -> Iterator[Task]:
    """Repeat by repeat, so that a partial study covers every network."""
    settings = {name: getattr(scale, name) for name in ("widths", "patch", "epochs", "train_rows", "mc_passes")}
    for dataset in scale.datasets:
        pin_settings(args.out / "runs" / dataset, settings)

    @functools.cache
    def load(dataset: str) -> tuple[data.Rows, data.Rows]:
        return data.load(dataset, dict(args.data).get(dataset), args.out / "downloads")

    def complete(run: runs.Run) -> None:
        runs.complete(run, scale, load(run.dataset), args.out, args.groups, args.device)

    for repeat in range(scale.repeats):
        variants = [variant for variant in scale.networks if scale.includes(variant, repeat)]
        for run in (runs.Run(dataset, variant, repeat) for dataset in scale.datasets for variant in variants):
            yield run.folder(args.out), functools.partial(complete, run)


def _imagenet_tasks(args: argparse.Namespace, scale: Scale) -> Iterator[Task]:
    corrupted = imagenet.corrupted_sets(args.imagenet_c)
    settings = {"model": args.imagenet_model, "train_rows": scale.train_rows, "corruptions": list(corrupted)}
    pin_settings(args.out / "runs" / "imagenet", settings)

    def complete(folder: Path, repeat: int) -> None:
        images = imagenet.split(args.imagenet, repeat, scale.train_rows)
        imagenet.complete(folder, args.imagenet_model, images, corrupted, args.groups, args.device)

    for repeat in range(scale.repeats):
        folder = runs.Run("imagenet", "pretrained", repeat).folder(args.out)
        yield folder, functools.partial(complete, folder, repeat)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def _named_folder(text: str) -> tuple[str, Path]:
    name, _, folder = text.partition("=")
    if name not in data.DATASETS or not folder:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=FOLDER, with a name among {', '.join(data.DATASETS)}")
    return name, Path(folder).expanduser()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.study", description=__doc__)
    add = parser.add_argument
    add("scale", choices=SCALES)
    add("--out", type=Path, help="the study's folder (default: out/study/SCALE)")
    add("--datasets", nargs="+", choices=data.DATASETS, help="in place of the scale's")
    add("--data", action="append", type=_named_folder, default=[], metavar="NAME=FOLDER", help="in place of a download")
    add("--networks", nargs="+", choices=VARIANTS, help="in place of the scale's")
    add("--repeats", type=_positive, help="in place of the scale's")
    add("--train-rows", type=_positive, help="use at most this many training rows")
    add("--groups", nargs="+", choices=methods.GROUPS, help="the groups of methods to fit")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--imagenet", type=Path, metavar="FOLDER", help="study a pretrained network on its train/ and val/ instead")
    add("--imagenet-c", type=Path, metavar="FOLDER", help="holds CORRUPTION/SEVERITY/CLASS/")
    add("--imagenet-model", default=imagenet.MODEL, metavar="MODEL", help="(default: %(default)s)")
    add("--publish", type=Path, metavar="PAGE", help="refresh what a Markdown page quotes, and write PAGE-tables.md")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--redo", nargs="+", choices=methods.GROUPS, default=[], help="discard these groups' results first")
    add("--report-only", action="store_true", help="only write the tables and figures of what has finished")
    return parser
