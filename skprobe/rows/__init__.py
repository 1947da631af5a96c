"""What estimators know of labelled rows: their classes, validity, identity and folds."""
