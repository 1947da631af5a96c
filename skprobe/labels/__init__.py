"""How a label becomes the number of a logit column, for estimators, score files and extraction alike.

There are two steps. `order` decides which class each column stands for, by one list of rules. `matching` then finds
the column of each label, however the label is spelled.

For the `y` of an estimator, `targets` uses `order`, and then compares labels exactly, as scikit-learn does.
`model_names` tidies the class names that a model brings, and `permutations` notices labels that are in another order
than the columns. `unknown` finds the rows that are of no class.
"""
