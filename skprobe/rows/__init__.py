"""What estimators need to know about labelled rows: whether they are valid, which are copies, and their folds."""
