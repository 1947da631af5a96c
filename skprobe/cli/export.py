"""skprobe export: the network and its calibrator as one file."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import skprobe
from skprobe.cli import flags
from skprobe.cli.outputs import check_output
from skprobe.messages import size_text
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
    force: flags.Force = False,
) -> None:
    """Export the calibrated network as one checked file.

    The file is run, and kept only if it agrees with the calibrator's predict_proba.

    \b
    Examples:
      skprobe export calibrator.h5 timm:resnet18.a1_in1k -o calibrated.onnx
      skprobe export calibrator.h5 mynet.py:build --weights best.pt -o calibrated.pt2
    """
    check_output(out, [calibrator, weights], suffixes=(".onnx", ".pt2"), overwrite=force)
    from skprobe.calibrators.pipelines import last_step
    from skprobe.network.loading import load_model
    from skprobe.network.loading.factories import defined_in_file
    from skprobe.network.loading.from_transformers import Precision
    from skprobe.serving.export import export_verified

    if ".py:" in model:  # The factory's file may register the class of a user's own calibrator.
        defined_in_file(model)
    fitted = skprobe.load(calibrator)
    provenance = last_step(fitted).schema_.provenance
    precision: Precision | None = None if provenance.prompt is None else "float32"
    loaded = load_model(model, weights, weights_key=weights_key, earlier=provenance, language_model=precision)
    say(f"Exporting {model}, then running the exported file.")
    difference = export_verified(fitted, loaded, out, allow_other_weights=allow_other_weights)
    print(f"{out}: {size_text(out.stat().st_size)}; its probabilities are within {difference:.1e} of predict_proba")
