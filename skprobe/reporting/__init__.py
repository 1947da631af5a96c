"""The plots, the tables and the HTML report."""
