"""python -m extract: parses, calls, prints."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from extract.options import MAX_FEATURES, Options
from skprobe.ranks import joined
from skprobe.terminal import plain_errors, show_version

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.command(no_args_is_help=True)
def main(
    model: Annotated[str, Argument(help="FILE.py:FACTORY, a function that returns the nn.Module.")],
    data: Annotated[str, Argument(help="An .npz file with the arrays X and y.")],
    out: Annotated[Path | None, Option("--out", "-o", help="The cache to write.")] = None,
    weights: Annotated[Path | None, Option(help="A fine-tuned checkpoint: safetensors, or a state dict.")] = None,
    blocks: Annotated[list[str] | None, Option(help="Module names or patterns, by commas.")] = None,
    max_features: Annotated[str, Option(help="Pool each block to this width; 'none' flattens.")] = str(MAX_FEATURES),
    batch_size: Annotated[int | None, Option(help="Rows in a forward pass; 64 by default.")] = None,
    device: Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    dtype: Annotated[str, Option(help="Store features as float16 or float32.")] = "float16",
    mc_dropout: Annotated[int | None, Option(help="Average this many passes with only dropout on.")] = None,
    seed: Annotated[int, Option(help="Of the dropout masks.")] = 0,
    amp: Annotated[bool, Option("--amp", help="Run the network in mixed precision.")] = False,
    skip_bad: Annotated[bool, Option("--skip-bad", help="Leave out unreadable images, and list them.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="List the blocks and the cache's size; write nothing.")] = False,
    force: Annotated[bool, Option("--force", help="Overwrite what is at the output path.")] = False,
    version: Annotated[bool, Option("--version", callback=show_version, is_eager=True)] = False,
) -> None:
    """Run a classifier over data, and cache its blocks' activations for skprobe.

    \b
    Example:
      python -m extract mynet.py:build holdout.npz -o holdout.h5
    """
    with plain_errors():
        if out is None and not dry_run:
            raise ValueError("Name the cache to write with -o CACHE.h5, or pass --dry-run.")
        if max_features.lower() != "none" and not max_features.isdecimal():
            raise ValueError(f"--max-features must be a whole number or 'none'; got {max_features!r}.")
        names = [name.strip() for part in blocks or ["auto"] for name in part.split(",")]
        options = Options(
            blocks="auto" if names == ["auto"] else names,
            max_features=int(max_features) if max_features.isdecimal() else None,
            batch_size=batch_size,
            device=device,
            dtype=dtype,
            weights=weights,
            mc_dropout=mc_dropout,
            seed=seed,
            amp=amp,
            skip_bad=skip_bad,
            force=force,
        )
        from extract.api import execute, plan
        from extract.summary import describe_outcome, describe_plan

        with joined() as ranks:
            job = plan(model, data, options)
            text = describe_plan(job) if dry_run else f"{out}: {describe_outcome(*execute(job, out))}"
            if ranks.rank == 0:
                print(text)
