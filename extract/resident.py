# FORWARDER: joblib files of 0.2 name this class.
from extract.model_cache import ModelCacheSlot as Slot

__all__ = ["Slot"]
