# FORWARDER: joblib files name KeptColumns here.
from skprobe.network.tap import KeptColumns, with_kept_columns

__all__ = ["KeptColumns", "with_kept_columns"]
