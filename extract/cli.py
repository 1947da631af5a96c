"""The command `python -m extract`. It parses its arguments, runs an extraction and prints the result.

Its flags are made from `extract.options`. torch is imported only when there is work to do, so that --help is instant.
"""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from extract.options import DEFAULTS, MAX_FEATURES, SPECS, Options, Spec
from skprobe.common.ranks import sharing_work
from skprobe.terminal.command import PlainCommand, plain_errors, show_version

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

# These flags are texts until `_parsed` reads them, so their defaults have another form than in Python.
_FLAG_DEFAULTS = DEFAULTS | {"blocks": None, "max_features": str(MAX_FEATURES)}


def _flag_parameter(name: str, spec: Spec) -> inspect.Parameter:
    """Return the parameter that one would write for this option in the signature of a typer command."""
    flag = Option("--" + name.replace("_", "-"), help=spec.help)
    annotation = Annotated[spec.flag_type, flag]  # type: ignore[name-defined]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=_FLAG_DEFAULTS[name], annotation=annotation)


def _with_option_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Replace `**flags` in a command's signature, which is what typer reads, by a flag for each option.

    The flags go before the command's own keyword-only parameters.
    """
    flags = [_flag_parameter(name, spec) for name, spec in SPECS.items() if spec.flag_type is not None]
    own = inspect.signature(command).parameters.values()
    first = [parameter for parameter in own if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
    last = [parameter for parameter in own if parameter.kind is parameter.KEYWORD_ONLY]
    command.__signature__ = inspect.Signature([*first, *flags, *last])  # type: ignore[attr-defined]
    return command


@app.command(cls=PlainCommand, no_args_is_help=True)
@_with_option_flags
def main(
    model: Annotated[
        str, Argument(help="timm:NAME, torchvision:NAME, hf:NAME, a folder, keras:FILE or FILE.py:FACTORY.")
    ],
    data: Annotated[
        str, Argument(help="A folder of images, a CSV, TSV, JSONL or Parquet table, an .npz or FILE.py:FACTORY.")
    ],
    out: Annotated[Path | None, Option("--out", "-o", help="The cache to write.")] = None,
    *,
    dry_run: Annotated[bool, Option("--dry-run", help="List the blocks and the cache's size; write nothing.")] = False,
    version: Annotated[
        bool, Option("--version", callback=show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
    **flags: Any,
) -> None:
    """Run a classifier over data, and cache its blocks' activations for skprobe.

    \b
    Images, in one folder a class or listed in a table:
      python -m extract timm:resnet18.a1_in1k photos/val -o holdout.h5
      python -m extract torchvision:resnet50 photos.csv -o holdout.h5 --skip-bad

    \b
    Only the classes that your data has, of the network's 1,000:
      python -m extract timm:resnet18.a1_in1k photos/val -o holdout.h5 --keep-classes present

    \b
    Your own checkpoint, with the preprocessing that it was trained with:
      python -m extract timm:resnet18 photos/val --weights best.pt --image-size 96 --mean 0.5 --std 0.5 -o holdout.h5

    \b
    Texts, pairs of texts, and unlabelled rows to predict:
      python -m extract hf:NAME reviews.csv -o holdout.h5 --classes bad,good
      python -m extract ./model pairs.jsonl -o holdout.h5 --text-column q --pair-column a
      python -m extract hf:NAME new.tsv -o new.h5 --no-labels

    \b
    A language model, by the word that it would say next:
      python -m extract hf:NAME reviews.csv -o holdout.h5 --prompt '{text} It was' --answers bad,good

    \b
    Whether a language model's responses are right, for given ones and for its own:
      python -m extract hf:NAME judged.csv -o holdout.h5 --prompt '{question}' --chat --response-column response
      python -m extract hf:NAME qa.csv -o holdout.h5 --prompt 'Q: {question}\\nA:' --generate 16 --reference-column a

    \b
    Your own model, on the arrays X and y or on your own Dataset:
      python -m extract keras:net.keras holdout.npz -o holdout.h5
      python -m extract mynet.py:build mydata.py:holdout --weights best.pt -o holdout.h5

    \b
    New rows for a calibrator, with no option to repeat:
      python -m extract timm:resnet18.a1_in1k photos/new --like calibrator.h5 -o new.h5

    \b
    See the blocks first; share the rows among four GPUs:
      python -m extract timm:resnet18.a1_in1k photos/val --dry-run
      torchrun --nproc-per-node 4 -m extract timm:resnet18.a1_in1k photos/val -o holdout.h5
    """
    with plain_errors():
        _check_destination(out, flags["output"], dry_run)
        options = _parsed(flags)
        from extract.api import execute, plan_job
        from extract.summary import describe_outcome, describe_plan, tell_reading

        with sharing_work(flags["device"]) as ranks:
            job = plan_job(model, data, options, out)
            if dry_run:
                tell_reading(job)
                text = describe_plan(job)
            else:
                X, y = execute(job, out)
                text = f"{out}: {describe_outcome(X, y)}"
            if ranks.rank == 0:
                print(text)


def _check_destination(out: Path | None, output: str | None, dry_run: bool) -> None:
    """Refuse a command that names no cache. --output is easily mistaken for --out, so the errors tell them apart."""
    if output is not None and output.lower().endswith((".h5", ".hdf5")):
        raise ValueError(f"--output picks one of the model's outputs. Name the cache to write with -o {output}.")
    if out is None and not dry_run:
        reminder = "" if output is None else " --output picks one of the model's outputs."
        raise ValueError(f"Name the cache to write with -o CACHE.h5, or pass --dry-run.{reminder}")


def _parsed(flags: dict[str, Any]) -> Options:
    """Return the options that the flags spell."""
    parsed = {
        "blocks": _parsed_blocks(flags["blocks"]),
        "max_features": _parsed_max_features(flags["max_features"]),
        "prompt": _parsed_prompt(flags["prompt"]),
    }
    return Options.among(flags | parsed)


def _parsed_blocks(values: list[str] | None) -> str | list[str]:
    """Return the names of the blocks. The flag may be repeated, and each value may list several."""
    names = [name.strip() for value in values or ["auto"] for name in value.split(",")]
    return "auto" if names == ["auto"] else names


def _parsed_max_features(text: str) -> int | None:
    if text.lower() == "none":
        return None
    if not text.isdecimal():
        raise ValueError(f"--max-features must be a whole number or 'none'; got {text!r}.")
    return int(text)


def _parsed_prompt(text: str | None) -> str | None:
    """Turn a typed backslash and n into a new line. A text with no field is a file's path, and stays as it is."""
    if text is None or "{" not in text:
        return text
    return text.replace("\\n", "\n")
