# FORWARDER
from extract.sources import open_pair

__all__ = ["open_pair"]
