"""Where joblib files from skprobe 0.1 look for the store of a cache."""

from skprobe.storage.cache.reader import CacheStore

__all__ = ["CacheStore"]
