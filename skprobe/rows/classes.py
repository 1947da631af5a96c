# FORWARDER
from skprobe.labels.targets import check_numbering, columns_of, resolve_classes

__all__ = ["check_numbering", "columns_of", "resolve_classes"]
