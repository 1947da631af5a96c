"""Calibrators in Pipeline, cross_val_score and GridSearchCV, over the hidden layers of an MLPClassifier."""

from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV, cross_val_score, train_test_split
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import Pipeline

from extract import Extractor
from skprobe import IsotonicCalibrator, LinearProbes, ProbeScalingCalibrator, TemperatureCalibrator
from skprobe.metrics import scorer

pixels, labels = load_digits(return_X_y=True)
X_train, X_rest, y_train, y_rest = train_test_split(pixels / 16, labels, train_size=300, random_state=0)
network = MLPClassifier((48, 24), learning_rate_init=0.01, random_state=0).fit(X_train, y_train)

X = Extractor(network).transform(X_rest)  # Its blocks are the two hidden layers.
X_holdout, X_test, y_holdout, y_test = train_test_split(X, y_rest, test_size=0.5, random_state=0)

nll = scorer("nll")  # Negated, as scikit-learn wants: greater is better.
pipeline = Pipeline([("probes", LinearProbes()), ("calibrator", ProbeScalingCalibrator())])
methods = {"probe": pipeline, "temperature": TemperatureCalibrator(), "isotonic": IsotonicCalibrator()}
for name, method in methods.items():
    losses = -cross_val_score(method, X_holdout, y_holdout, scoring=nll, cv=3)
    print(f"{name:12}  cross-validated NLL {losses.mean():.4f} (sd {losses.std():.4f})")

# One search picks both the method and its options. The baselines read only the logits, so they skip the probes.
grid = [
    {"probes__alpha": [0.001, 0.1]},
    {"probes": ["passthrough"], "calibrator": [TemperatureCalibrator(), IsotonicCalibrator()]},
]
search = GridSearchCV(pipeline, grid, scoring=nll, cv=3, error_score="raise").fit(X_holdout, y_holdout)
print(f"\nBest: {search.best_params_}, with a test NLL of {-search.score(X_test, y_test):.4f}")
