"""Calibration of rows that have many labels each, with an independent logit for each label.

`calibrator` holds `MultiLabelCalibrator`. `pooling` solves for its weights and curves, `separate` holds the usual
methods that it is compared with, and `diagnostics` looks for problems in the hold-out set.
"""
