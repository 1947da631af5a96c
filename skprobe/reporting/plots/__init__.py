"""Plots, as scikit-learn Display objects. pyplot is used only when `plot` is given no axes."""
