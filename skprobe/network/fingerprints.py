# FORWARDER
from skprobe.network.identity import fingerprint, has_fingerprint, weights_provenance

__all__ = ["fingerprint", "has_fingerprint", "weights_provenance"]
