"""The study's tables, as Markdown."""

from collections.abc import Iterable, Sequence

import numpy as np

from benchmarks.study.methods import METHODS
from benchmarks.study.results import DATASET_TITLES, Pair
from skprobe import wilcoxon_holm

METRIC_TITLES = {"nll": "NLL", "ece": "ECE", "brier": "Brier", "accuracy": "accuracy", "auc": "AUC"}

# The paper's test NLL before and after probe scaling: from temperature scaling, or from plain MC dropout.
_ORDER = ("vgg16", "vgg19", "resnet18", "resnet50", "wrn", "wrn-mc0.1", "wrn-mc0.2")
_ROWS = {
    "cifar100": [(1.238, 0.981), (1.303, 0.969), (1.047, 0.925), (0.965, 0.949), (0.890, 0.887)],
    "cifar10": [(0.263, 0.226), (0.269, 0.226), (0.191, 0.184), (0.190, 0.189), (0.149, 0.147)],
    "svhn": [(0.218, 0.191), (0.199, 0.181), (0.228, 0.205), (0.205, 0.191), (0.181, 0.174)],
    "fashion-mnist": [
        *[(0.274, 0.199), (0.267, 0.280), (0.261, 0.210), (0.331, 0.282), (0.252, 0.242)],
        *[(0.295, 0.237), (0.233, 0.212)],
    ],
}
PUBLISHED = {(name, variant): nll for name, row in _ROWS.items() for variant, nll in zip(_ORDER, row, strict=False)}
PUBLISHED |= {("imagenet", "pretrained"): (1.1066, 1.1065), ("imagenet-c", "pretrained"): (1.5903, 1.5903)}


def tables(pairs: Sequence[Pair]) -> dict[str, str]:
    """Each table by its name."""
    found = {}
    for dataset in dict.fromkeys(pair.dataset for pair in pairs):
        own = [pair for pair in pairs if pair.dataset == dataset]
        if plain := [pair for pair in own if not pair.mc_dropout]:
            found[f"{dataset}-summary"] = _beside_paper(plain, "temperature")
        if averaged := [pair for pair in own if pair.mc_dropout]:
            found[f"{dataset}-mc-dropout"] = _beside_paper(averaged, "uncalibrated")
        found |= {f"{dataset}-{metric}": _by_method(own, metric) for metric in METRIC_TITLES}
    if tested := [pair for pair in pairs if not pair.mc_dropout and not pair.dataset.startswith("imagenet")]:
        found["wilcoxon-pairs"] = _wilcoxon(tested, by_run=False)
        found["wilcoxon-runs"] = _wilcoxon(tested, by_run=True)
    return found


def _markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    first, *rest = ("| " + " | ".join(row) + " |" for row in (header, *rows))
    return "\n".join([first, "|---" * len(header) + "|", *rest])


def _number(value: float, digits: int = 4) -> str:
    return f"{value:.{digits}f}".removeprefix("0")


def _with_spread(values: np.ndarray) -> str:
    return _number(values.mean()) + (f" ± {_number(values.std(ddof=1))}" if len(values) > 1 else "")


def _methods(pairs: Sequence[Pair]) -> list[str]:
    return [method for method in METHODS if any(method in pair.methods for pair in pairs)]


def _beside_paper(pairs: Sequence[Pair], baseline: str) -> str:
    """Mean NLL, with its change from the baseline and the number of repeats in which it fell."""
    probing = [method for method in _methods(pairs) if method in ("paper", "probe")]

    def gain(pair: Pair, method: str) -> str:
        if method not in pair.methods:
            return ""
        before, after = pair.scores(baseline, "nll"), pair.scores(method, "nll")
        change, wins = after.mean() / before.mean() - 1, (after < before).sum()
        return f"{_number(after.mean())} ({change:+.1%}, {wins} of {len(after)})"

    def published(pair: Pair) -> str:
        if (pair.dataset, pair.variant) not in PUBLISHED:
            return ""
        before, after = PUBLISHED[pair.dataset, pair.variant]
        digits = 4 if pair.variant == "pretrained" else 3
        return f"{_number(before, digits)} to {_number(after, digits)} ({after / before - 1:+.1%})"

    header = [f"{DATASET_TITLES[pairs[0].dataset]}, NLL", METHODS[baseline], *map(METHODS.__getitem__, probing)]
    rows = (
        [pair.title, _number(pair.scores(baseline, "nll").mean()), *(gain(pair, m) for m in probing), published(pair)]
        for pair in pairs
    )
    return _markdown([*header, "in the paper"], rows)


def _by_method(pairs: Sequence[Pair], metric: str) -> str:
    def cell(pair: Pair, method: str) -> str:
        return _with_spread(pair.scores(method, metric)) if method in pair.methods else ""

    header = [f"{DATASET_TITLES[pairs[0].dataset]}, {METRIC_TITLES[metric]}", *(pair.title for pair in pairs)]
    rows = [[METHODS[method], *(cell(pair, method) for pair in pairs)] for method in _methods(pairs)]
    return _markdown(header, [*rows, ["repeats", *(str(len(pair.repeats)) for pair in pairs)]])


def _wilcoxon(pairs: Sequence[Pair], by_run: bool) -> str:
    """Each method's median difference from temperature scaling, and its p-value after Holm's correction."""
    shared = [method for method in METHODS if all(method in pair.methods for pair in pairs)]
    cells: dict[str, list[str]] = {METHODS[method]: [] for method in shared if method != "temperature"}
    for metric in METRIC_TITLES:
        repeats = {method: [pair.scores(method, metric) for pair in pairs] for method in shared}
        scores = {m: np.concatenate(r) if by_run else [values.mean() for values in r] for m, r in repeats.items()}
        for method, test in wilcoxon_holm(scores, baseline="temperature").items():
            cells[METHODS[method]].append(f"{test['median_difference']:+.4f} (p = {test['p_holm']:.2g})")
    units = f"{sum(len(pair.repeats) for pair in pairs)} runs" if by_run else f"{len(pairs)} pairs"
    header = [f"against temperature, {units}", *METRIC_TITLES.values()]
    return _markdown(header, ([title, *row] for title, row in cells.items()))
