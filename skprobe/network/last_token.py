# FORWARDER: joblib files name these two hooks here.
from skprobe.network.padding import _any_token_for_padding, _mark_padding

__all__ = ["_any_token_for_padding", "_mark_padding"]
