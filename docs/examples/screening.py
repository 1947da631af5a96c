"""Made-up scans, and a small network that screens them, for docs/guides/screening.md.

Running this file writes the network's weights, a labelled hold-out set and a later set of scans to the working folder.
"""

import numpy as np
import torch
from torch import nn

N_FEATURES = 12
SCANS_PER_PATIENT = 2


def scans(n_patients, seed, prevalence=0.04):
    """Return the features, the label and the patient of each scan. The scans of one patient are alike."""
    random = np.random.default_rng(seed)
    is_malignant = random.random(n_patients) < prevalence
    of_patient = random.normal(size=(n_patients, N_FEATURES)) + is_malignant[:, None]
    patients = np.repeat(np.arange(n_patients), SCANS_PER_PATIENT)
    features = of_patient[patients] + random.normal(scale=0.7, size=(len(patients), N_FEATURES))
    return features.astype(np.float32), is_malignant[patients].astype(int), patients


def build():
    """Return the untrained network."""
    layers = [nn.Sequential(nn.Linear(n_inputs, 16), nn.ReLU()) for n_inputs in (N_FEATURES, 16)]
    return nn.Sequential(*layers, nn.Linear(16, 2))


def train():
    """Return the network, trained on as many malignant scans as benign ones."""
    torch.manual_seed(0)
    network = build()
    features, labels, _ = map(torch.from_numpy, scans(500, seed=0, prevalence=0.5))
    optimizer = torch.optim.Adam(network.parameters(), lr=0.01)
    for _ in range(40):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(features), labels).backward()
        optimizer.step()
    return network


if __name__ == "__main__":
    torch.save(train().state_dict(), "weights.pt")
    for seed, name in enumerate(["holdout", "later"], start=1):
        features, labels, patients = scans(5000, seed)
        np.savez(f"{name}.npz", X=features, y=labels, groups=patients)
        print(f"{name}.npz: {len(labels):,} scans, of which {labels.sum()} are malignant")
