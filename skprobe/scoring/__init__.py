"""The measurements of predictions that the metrics, the plots and the comparison share."""
