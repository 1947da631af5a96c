# FORWARDER
from skprobe.rows.near_copies import Embedding

__all__ = ["Embedding"]
