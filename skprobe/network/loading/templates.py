# FORWARDER: joblib files name Template here.
from skprobe.preprocessing.prompts import PromptTemplate as Template

__all__ = ["Template"]
