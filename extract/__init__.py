"""Run a network over labelled data, and keep its blocks' activations for skprobe.

To follow one extraction, read `api`, then `job`, which plans it, and then `run`, which turns each batch into rows.
`sources` reads the data, `labels` matches its labels to the logit columns, and `to_disk` writes the cache.
"""

import lazy_loader

import skprobe  # noqa: F401  (It makes old module names importable, which joblib files of an Extractor need.)

# The public names are listed in __init__.pyi, and imported on first use, so that --help does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
