"""Probe scaling: calibrate a neural network from its hidden layers, inside scikit-learn."""

import lazy_loader

from skprobe import moves as _moves

__version__ = "0.3.0"

# The public names are listed in __init__.pyi. Each is imported on first use, so that `import skprobe` and
# `--help` pay for no heavy dependency.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

_moves.install()
