# FORWARDER: this module is skprobe.probes.training.loader.
import sys

from skprobe.probes.training import loader

sys.modules[__name__] = loader
