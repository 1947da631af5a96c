# FORWARDER
from extract.sources.tables import label_names_of

__all__ = ["label_names_of"]
