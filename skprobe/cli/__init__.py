"""The skprobe command. Each subcommand imports what it needs when it runs, so that --help is instant."""

from typing import Annotated

import typer

from skprobe.cli import check, compare, export, fit, info, predict
from skprobe.terminal.command import PlainCommand, plain_errors, show_version

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None, no_args_is_help=True)


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", callback=show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Calibrate a neural network from its hidden layers.

    \b
    Examples, from a network to a calibrated ONNX file:
      python -m extract timm:resnet18.a1_in1k photos/val --keep-classes present -o holdout.h5
      skprobe compare holdout.h5 --report report.html
      skprobe fit holdout.h5 --method auto -o calibrator.h5
      skprobe export calibrator.h5 timm:resnet18.a1_in1k -o calibrated.onnx
    """


for command in (info.info, compare.compare, fit.fit, predict.predict, check.check, export.export):
    app.command(cls=PlainCommand, no_args_is_help=True)(plain_errors()(command))
