# FORWARDER
import sys

from skprobe.rows import near_copies
from skprobe.rows.near_copies import Overlap, Sketch, overlap_note, shared_rows, sketch_of

__all__ = ["Overlap", "Sketch", "overlap_note", "shared_rows", "sketch_of"]

sys.modules[__name__] = near_copies  # A test patches a function of this module.
