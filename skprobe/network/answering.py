# FORWARDER: joblib files name Answering and _AnswerHead here.
from skprobe.network.verbalizer import Verbalizer as Answering
from skprobe.network.verbalizer import _AnswerHead, as_recorded, check_language_model

__all__ = ["Answering", "_AnswerHead", "as_recorded", "check_language_model"]
