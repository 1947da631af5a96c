"""python -m extract: parses, calls, prints."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from extract.options import MAX_FEATURES, Options
from skprobe.common.ranks import sharing_work
from skprobe.terminal.command import PlainCommand, plain_errors, show_version

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.command(cls=PlainCommand, no_args_is_help=True)
def main(
    context: typer.Context,
    model: Annotated[
        str, Argument(help="timm:NAME, torchvision:NAME, hf:NAME, a folder, keras:FILE or FILE.py:FACTORY.")
    ],
    data: Annotated[
        str, Argument(help="A folder of images, a CSV, TSV, JSONL or Parquet table, an .npz or FILE.py:FACTORY.")
    ],
    out: Annotated[Path | None, Option("--out", "-o", help="The cache to write.")] = None,
    weights: Annotated[Path | None, Option(help="A fine-tuned checkpoint: its file, or the Trainer's folder.")] = None,
    weights_key: Annotated[str | None, Option(help="Which of its weights, such as state_dict_ema.")] = None,
    image_size: Annotated[str | None, Option(help="Resize each whole image to this: 96, or HEIGHTxWIDTH.")] = None,
    resize: Annotated[int | None, Option(help="Resize the shorter side to this, then crop --image-size.")] = None,
    mean: Annotated[str | None, Option(help="Of pixels from 0 to 1: one number, or one a channel by commas.")] = None,
    std: Annotated[str | None, Option(help="Likewise, to divide by.")] = None,
    transform: Annotated[str | None, Option(help="FILE.py:NAME of your own transform, in place of those four.")] = None,
    like: Annotated[Path | None, Option(help="Extract as this calibrator's or cache's rows were extracted.")] = None,
    tokenizer: Annotated[str | None, Option(help="A tokenizer's name or folder, for a model that has none.")] = None,
    output: Annotated[str | None, Option(help="The logits' key or place, if the model returns several things.")] = None,
    blocks: Annotated[list[str] | None, Option(help="Module names or patterns, by commas.")] = None,
    max_features: Annotated[str, Option(help="Pool each block to this width; 'none' flattens.")] = str(MAX_FEATURES),
    batch_size: Annotated[int | None, Option(help="Rows in a forward pass; 64 by default.")] = None,
    device: Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    dtype: Annotated[str, Option(help="Store features as float16 or float32.")] = "float16",
    mc_dropout: Annotated[int | None, Option(help="Average this many passes with only dropout on.")] = None,
    seed: Annotated[int, Option(help="Of the dropout masks.")] = 0,
    amp: Annotated[bool, Option("--amp", help="Run the network in mixed precision.")] = False,
    skip_bad: Annotated[bool, Option("--skip-bad", help="Leave out unreadable images, and list them.")] = False,
    workers: Annotated[int | None, Option(help="Processes that decode; by default, the spare cores.")] = None,
    classes: Annotated[str | None, Option(help="Each logit's class: a,b,c or a file with one name a line.")] = None,
    keep_classes: Annotated[
        str | None, Option(help="Keep only these classes: 'present' in the data, a,b,c or a file with one a line.")
    ] = None,
    augment: Annotated[str | None, Option(help="'mirror' adds each image's mirror as a row; for training.")] = None,
    prompt: Annotated[
        str | None, Option(help="A language model's template, or its file: {column} is a field, \\n a new line.")
    ] = None,
    answers: Annotated[str | None, Option(help="The words that may follow it: a,b or CLASS=WORD,CLASS=WORD.")] = None,
    chat: Annotated[bool, Option("--chat", help="Wrap the prompt in the model's chat template.")] = False,
    no_labels: Annotated[bool, Option("--no-labels", help="Read the data as unlabelled.")] = False,
    text_column: Annotated[str | None, Option(help="A table's column of texts.")] = None,
    pair_column: Annotated[str | None, Option(help="Its column of second texts, for pairs.")] = None,
    image_column: Annotated[str | None, Option(help="Its column of image paths.")] = None,
    label_column: Annotated[str | None, Option(help="Its column of labels.")] = None,
    group_column: Annotated[str | None, Option(help="Its column of groups, which folds keep together.")] = None,
    id_column: Annotated[str | None, Option(help="Its column of row ids.")] = None,
    delimiter: Annotated[str | None, Option(help="Its delimiter, such as ';' or 'tab'.")] = None,
    encoding: Annotated[str | None, Option(help="Its encoding, such as cp1251.")] = None,
    sheet: Annotated[str | None, Option(help="Its sheet, if it is a workbook of several.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="List the blocks and the cache's size; write nothing.")] = False,
    force: Annotated[bool, Option("--force", help="Overwrite what is at the output path.")] = False,
    version: Annotated[bool, Option("--version", callback=show_version, is_eager=True)] = False,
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
        if output is not None and output.lower().endswith((".h5", ".hdf5")):
            raise ValueError(f"--output picks one of the model's outputs. Name the cache to write with -o {output}.")
        if out is None and not dry_run:
            other = "" if output is None else " --output picks one of the model's outputs."
            raise ValueError(f"Name the cache to write with -o CACHE.h5, or pass --dry-run.{other}")
        if max_features.lower() != "none" and not max_features.isdecimal():
            raise ValueError(f"--max-features must be a whole number or 'none'; got {max_features!r}.")
        names = [name.strip() for part in blocks or ["auto"] for name in part.split(",")]
        width = int(max_features) if max_features.isdecimal() else None
        parsed = {"blocks": "auto" if names == ["auto"] else names, "max_features": width}
        if prompt is not None and "{" in prompt:  # A template, and not its file.
            parsed["prompt"] = prompt.replace("\\n", "\n")
        options = Options.among(context.params | parsed)
        from extract.api import execute, open_job
        from extract.summary import describe_outcome, describe_plan

        with sharing_work(device) as ranks:
            job = open_job(model, weights, data, options)
            text = describe_plan(job) if dry_run else f"{out}: {describe_outcome(*execute(job, out))}"
            if ranks.rank == 0:
                print(text)
