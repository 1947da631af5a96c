"""A network and its calibrator as one torch module, one pipeline of transformers, or one exported file."""
