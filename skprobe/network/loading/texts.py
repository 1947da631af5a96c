# FORWARDER: joblib files name Tokenize here.
from skprobe.preprocessing.texts import TransformersTokenizer as Tokenize

__all__ = ["Tokenize"]
