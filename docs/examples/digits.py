"""Train a small network on scikit-learn's digits, extract its activations, and compare calibrators."""

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

from extract import extract_activations
from skprobe import compare

digits = load_digits()
images = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32)
X_train, X_rest, y_train, y_rest = train_test_split(images, torch.tensor(digits.target), train_size=400, random_state=0)
X_holdout, X_test, y_holdout, y_test = train_test_split(X_rest, y_rest, test_size=0.5, random_state=0)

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

holdout = extract_activations(model, (X_holdout, y_holdout))
test = extract_activations(model, (X_test, y_test))

comparison = compare(*holdout, test=test)
print(comparison)
comparison.save_report("out/report.html", title="A small network on scikit-learn's digits")
print("\nThe report, with plots, is in out/report.html")
