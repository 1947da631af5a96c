from .api import extract_activations as extract_activations
from .extractor import Extractor as Extractor
