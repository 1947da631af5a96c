"""Measurements of predictions, which the metrics, the plots and the comparison share."""
