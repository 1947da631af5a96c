# FORWARDER
from skprobe.images.decoding import SUFFIXES, decode, why_unreadable

__all__ = ["SUFFIXES", "decode", "why_unreadable"]
