"""`compare` for rows that have many labels each.

It has the sets, folds, fits, significance tests and rule for recommending of every comparison. `outcome` holds its own
scores, `advice` its own words, and `comparison` the steps and the result.
"""
