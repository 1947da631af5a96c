"""A network and its calibrator as one module, or one exported file."""
