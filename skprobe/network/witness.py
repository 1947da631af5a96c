# FORWARDER
from skprobe.network.identity import noise_reference as noise_witness_of
from skprobe.network.identity import response_to_noise
from skprobe.network.identity import text_reference as witness_of

__all__ = ["noise_witness_of", "response_to_noise", "witness_of"]
