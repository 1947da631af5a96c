"""skprobe fit: fit one calibrator, and save it."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import skprobe
from skprobe.calibrators.catalogue import KEEP_TOP, METHOD_NAMES, make_calibrator, make_probes, traits_of
from skprobe.cli import flags
from skprobe.cli.choices import ClassPrior, compared_methods, method_key, parse_class_prior
from skprobe.cli.outputs import check_output
from skprobe.cli.policy_flags import parse_threshold_share, policy_from_flags, resolve_class_flags
from skprobe.common.ranks import sharing_work
from skprobe.files.options import ScoreOptions
from skprobe.messages import check_choice, option, warn
from skprobe.rows.traits import check_class_options, check_keep_top, row_traits
from skprobe.terminal.progress import progress_bar

if TYPE_CHECKING:
    from skprobe.calibrators.base import BaseCalibrator
    from skprobe.cli.inputs import Labelled
    from skprobe.decisions.policy import DecisionPolicy
    from skprobe.evaluation.comparison import Comparison


@flags.with_score_flags
def fit(
    holdout: flags.Holdout,
    out: Annotated[Path, Option("--out", "-o", help="The calibrator to write.")],
    train: flags.Train = None,
    method: Annotated[
        str,
        Option(
            help=f"One of {', '.join(METHOD_NAMES)}; or auto, for the method that compare recommends. Those that end "
            "in both learn from --train and the hold-out set together."
        ),
    ] = "probe",
    probes: flags.Probes = None,
    class_prior: flags.ClassPrior = None,
    keep_top: flags.KeepTop = False,
    coverage: Annotated[
        float | None,
        Option(help="Predict sets of classes that hold the true class for this share of rows, such as 0.95."),
    ] = None,
    max_error: Annotated[
        float | None, Option(help="Accept only rows among which at most this share is wrong, such as 0.01.")
    ] = None,
    accept_classes: Annotated[
        str | None, Option(help="With --max-error: accept only predictions of these classes, separated by commas.")
    ] = None,
    min_recall: Annotated[
        float | None, Option(help="Flag at least this share of the rows of the --positive class, such as 0.95.")
    ] = None,
    positive: Annotated[
        str | None, Option(help="The class that --min-recall must find, or several, separated by commas.")
    ] = None,
    confidence: Annotated[
        float | None, Option(help="The chance that --max-error or --min-recall holds. The default is 0.9.")
    ] = None,
    by_class: Annotated[bool, Option("--by-class", help="Keep each guarantee within each class.")] = False,
    set_score: Annotated[
        str | None,
        Option(help="How sets are built: probability (the default) gives the smallest, and adaptive no empty one."),
    ] = None,
    threshold_share: Annotated[
        str | None,
        Option(
            metavar="SHARE",
            help="The share of rows that set the thresholds and do not fit the calibrator. The default, auto, leaves "
            "the calibrator the rows that it needs.",
        ),
    ] = None,
    device: Annotated[str, Option(help="Where probes train: auto, cpu, cuda or cuda:N.")] = "auto",
    force: flags.Force = False,
    labels: Annotated[Path | None, Option(help="A file of labels, for a score file that has none.")] = None,
    *,
    options: ScoreOptions,
) -> None:
    """Fit a calibrator on a hold-out set, and save it.

    \b
    Examples:
      skprobe fit holdout.h5 --method auto -o calibrator.h5
      skprobe fit holdout.h5 --method auto --coverage 0.95 --max-error 0.01 -o calibrator.h5
      skprobe fit holdout.h5 --min-recall 0.95 --positive 1 -o calibrator.h5
      skprobe fit holdout.h5 --class-prior uniform --keep-top -o calibrator.h5
      skprobe fit holdout.h5 --train train.h5 -o calibrator.h5
      skprobe fit holdout.h5 --train train.h5 --method memory-both -o calibrator.h5
      skprobe fit holdout.h5 --train train.h5 --probes linear,mlp -o calibrator.h5
      skprobe fit scores.csv --logits --method temperature -o calibrator.h5
      torchrun --nproc-per-node 4 -m skprobe fit holdout.h5 --train train.h5 -o calibrator.h5
    """
    method = method_key(method)
    check_choice("--method", method, ["auto", *METHOD_NAMES])
    _check_flags_apply(method, train=train, probes=probes, class_prior=class_prior, keep_top=keep_top)
    if traits_of(method).uses_both_sets and train is None:
        raise ValueError(f"The method {method!r} also learns from the training set. Give that with --train.")
    kinds = None if probes is None else make_probes(probes)
    policy = policy_from_flags(
        coverage=coverage,
        max_error=max_error,
        accept_classes=accept_classes,
        min_recall=min_recall,
        positive=positive,
        confidence=confidence,
        by_class=by_class or None,
        set_score=set_score,
        threshold_share=parse_threshold_share(threshold_share),
    )
    from skprobe.calibrators.probing import with_trained_probes
    from skprobe.cli.describe import as_text, describe_calibrator
    from skprobe.cli.inputs import is_cache, read_labelled, read_training
    from skprobe.files.scores import labels_beside

    check_output(out, [holdout, train, labels, labels_beside(holdout), options.classes], overwrite=force)
    [(X, y)] = read_labelled([holdout], options, [labels] if labels else [], for_policy=policy is not None)
    check_keep_top(keep_top, X.schema.task)
    check_class_options(X.schema.task, class_prior=class_prior, keep_top=keep_top)
    if policy is not None:
        resolve_class_flags(policy, X.schema)
    training = None if train is None else read_training(train, X)
    prior = parse_class_prior(class_prior, X.class_names)
    has_blocks = bool(X.block_names)
    if method == "probe" and not has_blocks and prior is None:
        on_logits = "pooled" if X.schema.task == "multilabel" else row_traits(X.schema.task).baseline
        title = traits_of(on_logits, X.schema.task).title
        warn(f"{holdout} has no hidden layers, so probe scaling is {title}. See --method for others.")
    trains_probes = has_blocks and (method == "auto" or traits_of(method).needs_blocks)
    if device not in ("auto", "cpu") and not trains_probes:
        warn(f"Only probes train on --device {device}, and this fit has none, so it runs on the CPU.")
    names = [] if method == "auto" else [method]
    rows = _rows_for_choosing(policy, (X, y)) if method == "auto" else (X, y)
    sizes = len(rows[0]), 0 if training is None else len(training[0])
    methods = compared_methods(names, kinds if has_blocks else None, X.schema, holdout, sizes)
    if prior is not None:
        methods.setdefault("probe", make_calibrator("probe"))
    for name in [name for name in methods if traits_of(name).needs_blocks]:
        methods[name].set_params(device=device if has_blocks else "auto")
        if prior is not None or keep_top:
            methods[name].set_params(class_prior=prior, keep_top=keep_top)
    with sharing_work(device) as ranks:
        is_first = ranks.rank == 0
        if method == "auto":
            comparison = _compare(methods, rows, training, prior, keep_top, max_error, shown=is_first)
            if is_first:
                print(f"{comparison}\n", flush=True)
            method = comparison.recommended
            if prior is not None and not traits_of(method).needs_blocks:
                warn(f"The recommended method, {method}, makes no use of --class-prior. --method probe does.")
        calibrator = methods[method]
        with progress_bar("Fitting", 2, shown=is_first) as advance:
            arguments = {}
            if traits_of(method).uses_both_sets:
                arguments["train"] = training
            elif training is not None and traits_of(method).needs_blocks:
                calibrator = with_trained_probes(calibrator, *training)
            advance(1)
            if policy is not None:
                calibrator = policy.set_params(calibrator=calibrator)
            calibrator.fit(X, y, **arguments)
            advance(1)
        if is_first:
            skprobe.save(calibrator, out)
            facts = describe_calibrator(calibrator, out) | {"n_rows": len(X)}
            print(as_text(out, facts, with_reading=is_cache(holdout)))


def _rows_for_choosing(policy: "DecisionPolicy | None", data: "Labelled") -> "Labelled":
    """Return the rows on which a method may be chosen, and hold the policy to the split that gave them.

    Choosing a method is part of fitting, so it must not see the rows that set a policy's thresholds.
    """
    if policy is None:
        return data
    X, y = data
    split = policy.split(X, y)
    policy.set_params(threshold_share=split.share)  # "auto" would split anew for the method that is chosen.
    return X[split.fitting], y[split.fitting]


def _check_flags_apply(method: str, **flags: object) -> None:
    """Refuse a flag that the chosen method would ignore."""
    allowed = set(flags) if method in ("auto", "probe", "probe both") else set()
    if traits_of(method).needs_blocks:
        allowed |= {"train", "class_prior", "keep_top"}
    if method in KEEP_TOP:
        allowed.add("keep_top")
    for name, value in flags.items():
        if value and name not in allowed:
            raise ValueError(
                f"{option(name)} is for the probes, not for --method {method}. Leave out one or the other."
            )


def _compare(
    methods: "dict[str, BaseCalibrator]",
    data: "Labelled",
    training: "Labelled | None",
    prior: ClassPrior,
    keep_top: bool,
    max_error: float | None,
    shown: bool,
) -> "Comparison":
    """Compare the methods by cross-validation, with a progress bar if `shown`."""
    from skprobe.evaluation.compare import run_comparison
    from skprobe.evaluation.splits import ComparisonSets

    with progress_bar("Comparing", None, shown=shown) as bar:
        sets = ComparisonSets.checked(data, train=training, test=None)
        return run_comparison(
            sets, methods, class_prior=prior, keep_top=keep_top, max_error=max_error, on_progress=bar.show
        )
