"""Calibrate a 4-64-3 Keras network on iris: temperature scaling, then probe scaling, each with its 50-bin ECE."""

import os

os.environ["KERAS_BACKEND"] = "torch"  # Keras reads this when it is imported.

import keras
import numpy as np
from sklearn.datasets import load_iris
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler

from extract import extract_activations
from skprobe import ProbeScalingCalibrator, TemperatureCalibrator, Uncalibrated, compare
from skprobe.metrics import expected_calibration_error, negative_log_likelihood

X, y = load_iris(return_X_y=True)
X, first = np.unique(X, axis=0, return_index=True)  # Iris lists one flower twice.
y = y[first]
X_train, X_rest, y_train, y_rest = train_test_split(X, y, train_size=50, stratify=y, random_state=0)
scaler = StandardScaler().fit(X_train)
X_train, X_rest = scaler.transform(X_train), scaler.transform(X_rest)
X_holdout, X_test, y_holdout, y_test = train_test_split(X_rest, y_rest, test_size=50, stratify=y_rest, random_state=0)

keras.utils.set_random_seed(0)
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(64, "relu"), keras.layers.Dense(3, "softmax")])
model.compile(optimizer="adam", loss="sparse_categorical_crossentropy")
model.fit(X_train, y_train, epochs=50, verbose=0)

# The logits are taken from before the model's softmax.
holdout = extract_activations(model, (X_holdout, y_holdout))
A_test, y_test = extract_activations(model, (X_test, y_test))

calibrators = {
    "uncalibrated": Uncalibrated(),
    "temperature": TemperatureCalibrator(),
    "probe": ProbeScalingCalibrator(),
}
for name, calibrator in calibrators.items():
    proba = calibrator.fit(*holdout).predict_proba(A_test)
    ece = expected_calibration_error(y_test, proba, n_bins=50)
    print(f"{name:12}  50-bin ECE {ece:.4f}  NLL {negative_log_likelihood(y_test, proba):.4f}")
print(f"T = {calibrators['temperature'].temperature_:.3f}\n")

# With so few rows in 50 bins, much of that ECE is noise. The paired interval says what they can show.
print(compare(*holdout, test=(A_test, y_test), methods=calibrators))
