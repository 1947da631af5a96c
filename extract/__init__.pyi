from .api import extract_activations as extract_activations
