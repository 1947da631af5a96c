# FORWARDER: `stamp` is `identity.cache_key`, with one more entry that belongs beside its only caller.
from collections.abc import Mapping

from skprobe.calibrators.pipelines import steps_of
from skprobe.network.identity import cache_key
from skprobe.network.identity import fingerprints_in as weights_digests

__all__ = ["stamp", "weights_digests"]


def stamp(arguments: Mapping[str, object]) -> list[object]:
    """Return the arguments' cache key, with the schemas of `like`, which change if that estimator is fitted again."""
    schemas = [getattr(step, "schema_", None) for step in steps_of(arguments.get("like"))]
    return [*cache_key(arguments), schemas]
