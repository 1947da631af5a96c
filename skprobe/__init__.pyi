from . import metrics as metrics
from .activations import Activations as Activations
from .blockwise import Blockwise as Blockwise
from .calibrators.base import BaseCalibrator as BaseCalibrator
from .calibrators.isotonic import IsotonicCalibrator as IsotonicCalibrator
from .calibrators.last_layer import LastLayerCalibrator as LastLayerCalibrator
from .calibrators.matrix import MatrixScalingCalibrator as MatrixScalingCalibrator
from .calibrators.platt import PlattCalibrator as PlattCalibrator
from .calibrators.probe_scaling import ProbeScalingCalibrator as ProbeScalingCalibrator
from .calibrators.spline import SplineCalibrator as SplineCalibrator
from .calibrators.temperature import TemperatureCalibrator as TemperatureCalibrator
from .calibrators.uncalibrated import Uncalibrated as Uncalibrated
from .common.state import register as register
from .evaluation.compare import compare as compare
from .evaluation.significance import wilcoxon_holm as wilcoxon_holm
from .probes.base import BaseProbes as BaseProbes
from .probes.linear import LinearProbes as LinearProbes
from .probes.mlp import MLPProbes as MLPProbes
from .probes.neighbors import NeighborProbes as NeighborProbes
from .reporting.plots.contribution import ProbeContributionDisplay as ProbeContributionDisplay
from .reporting.plots.reliability import ReliabilityDisplay as ReliabilityDisplay
from .reporting.plots.risk_coverage import RiskCoverageDisplay as RiskCoverageDisplay
from .serving.model import CalibratedModel as CalibratedModel
from .storage.cache.reader import load_cache as load_cache
from .storage.saving import load as load
from .storage.saving import save as save

__version__: str
