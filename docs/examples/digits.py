"""Train a small network on scikit-learn's digits, choose a calibrator for it, and see what that would accept."""

import torch
from sklearn.datasets import load_digits
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import train_test_split
from torch import nn

from extract import extract_activations
from skprobe import (
    DecisionPolicy,
    LastLayerCalibrator,
    LinearProbes,
    MatrixScalingCalibrator,
    MemoryProbes,
    ProbeScalingCalibrator,
    TemperatureCalibrator,
    Uncalibrated,
    compare,
)

MAX_ERROR = 0.02

digits = load_digits()
images = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32)
X_train, X_rest, y_train, y_rest = train_test_split(images, torch.tensor(digits.target), train_size=400, random_state=0)

torch.manual_seed(0)
model = nn.Sequential(
    nn.Sequential(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU()),
    nn.Sequential(nn.Conv2d(16, 32, 3, stride=2, padding=1), nn.ReLU()),
    nn.Sequential(nn.Conv2d(32, 32, 3, stride=2, padding=1), nn.ReLU()),
    nn.Flatten(),
    nn.Linear(128, 10),
)
optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(40):
    for rows in torch.randperm(len(X_train)).split(50):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(X_train[rows]), y_train[rows]).backward()
        optimiser.step()

# A third of the other rows each: to choose and fit a method, to set its threshold, and to measure the result.
X, y = extract_activations(model, (X_rest, y_rest))
holdout, for_threshold, test = ((X[start::3], y[start::3]) for start in range(3))

methods = {
    "uncalibrated": Uncalibrated(),
    "temperature": TemperatureCalibrator(),
    "matrix": MatrixScalingCalibrator(),
    "last layer": LastLayerCalibrator(),
    "probe": ProbeScalingCalibrator(),
    "memory": ProbeScalingCalibrator(probes=[LinearProbes(), MemoryProbes()]),
}
comparison = compare(*holdout, methods=methods)
print(comparison)
comparison.save_report("out/report.html", title="A small network on scikit-learn's digits")
print("\nThe report, with plots, is in out/report.html")


def accepted_by(name):
    calibrator = FrozenEstimator(methods[name].fit(*holdout))
    policy = DecisionPolicy(calibrator, max_error=MAX_ERROR).fit(*for_threshold)
    X_test, y_test = test
    accepted = policy.accept(X_test)
    n_wrong = (policy.predict(X_test) != y_test)[accepted].sum()
    return f"accepts {accepted.mean():.0%} of {len(y_test)} new rows; {n_wrong} of those {accepted.sum()} are wrong."


print(f"\nWith a bound of {MAX_ERROR:.0%} on the errors among accepted rows, at 90% confidence:")
print("Temperature scaling", accepted_by("temperature"))
print(f"The recommended method, {comparison.recommended},", accepted_by(comparison.recommended))
