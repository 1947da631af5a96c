"""skprobe export: the network and its calibrator as one file."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from skprobe.cli import flags
from skprobe.cli.outputs import check_output
from skprobe.terminal.progress import say


def export(
    calibrator: flags.Calibrator,
    model: Annotated[str, Argument(help="The network, named as it was for python -m extract.")],
    out: Annotated[Path, Option("--out", "-o", help="The .onnx or .pt2 to write.")],
    weights: Annotated[Path | None, Option(help="A fine-tuned checkpoint: its file, or the Trainer's folder.")] = None,
    weights_key: Annotated[
        str | None,
        Option(help="Which weights to take, if the checkpoint has several. By default, the calibrated ones."),
    ] = None,
    allow_other_weights: Annotated[
        bool, Option("--allow-other-weights", help="Accept other weights than those that were calibrated.")
    ] = False,
    upsample: Annotated[
        bool, Option("--upsample", help="For pixels: give the outputs at the images' size, if the logits are smaller.")
    ] = False,
    example: Annotated[
        str | None, Option(help="Real inputs to check the file on, in any form that python -m extract takes.")
    ] = None,
    tokenizer: Annotated[str | None, Option(help="A tokenizer's name or folder, for a model that has none.")] = None,
    transform: Annotated[str | None, Option(help="The transform that prepared the images: FILE.py:NAME.")] = None,
    text_column: Annotated[str | None, Option(help="The example's column of texts.")] = None,
    pair_column: Annotated[str | None, Option(help="The example's column of second texts, for pairs.")] = None,
    image_column: Annotated[str | None, Option(help="The example's column of image paths.")] = None,
    force: flags.Force = False,
) -> None:
    """Export the calibrated network as one checked file.

    The file is run, and kept only if it agrees with the calibrator's predict_proba, on the --example or else on
    made-up inputs.

    \b
    Examples:
      skprobe export calibrator.h5 timm:resnet18.a1_in1k -o calibrated.onnx
      skprobe export calibrator.h5 mynet.py:build --weights best.pt -o calibrated.pt2 --example holdout.npz
    """
    check_output(out, [calibrator, weights], suffixes=(".onnx", ".pt2"), overwrite=force)
    from skprobe import exporting

    say(f"Exporting {model}, then running the exported file.")
    report = exporting.export(
        model,
        calibrator,
        out,
        example=example,
        weights=weights,
        weights_key=weights_key,
        allow_other_weights=allow_other_weights,
        upsample=upsample,
        tokenizer=tokenizer,
        transform=transform,
        text_column=text_column,
        pair_column=pair_column,
        image_column=image_column,
    )
    print(report)
