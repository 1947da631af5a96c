"""Public objects that hold a model or a transform of another library. Only public names of skprobe are used.

Other libraries do not promise to open their old pickles, so no file of these objects is kept. What is recorded is
the names of our own classes and functions that each pickle holds.
"""

import os
from tempfile import TemporaryDirectory

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression

import extract
import skprobe
from tests import hugging_face, language_models
from tests.released import examples

TEXTS = hugging_face.texts(60)
PICTURES = hugging_face.pictures(60)
LABELS = np.arange(60) % 2


def keras_model():
    os.environ["KERAS_BACKEND"] = "torch"
    import keras

    layers = keras.layers
    inner = keras.Sequential([layers.Dense(6, "relu"), layers.Dropout(0.5)])
    model = keras.Sequential([keras.Input((4,)), layers.Dense(8, "relu"), inner, layers.Dense(2, "softmax")])
    return model, np.random.default_rng(0).normal(size=(60, 4)), {}


def encoder_with_head():
    from sentence_transformers import SentenceTransformer

    with TemporaryDirectory() as folder:
        hugging_face.saved(folder, hugging_face.bert().bert, hugging_face.tokenizer())
        encoder = SentenceTransformer(folder, device="cpu")
    return (encoder, LogisticRegression().fit(encoder.encode(TEXTS), LABELS)), TEXTS, {}


def prompted_model():
    options = {"prompt": language_models.PROMPT, "answers": language_models.ANSWERS}
    return language_models.language_model(), TEXTS, options | {"tokenizer": language_models.tiny_tokenizer()}


def text_classifier():
    return hugging_face.bert(), TEXTS, {"tokenizer": hugging_face.tokenizer()}


def image_classifier():
    model, processor = hugging_face.vit()
    return model, PICTURES, {"tokenizer": processor}


def with_transform():
    from torchvision import transforms

    transform = transforms.Compose([transforms.Grayscale(), transforms.Resize((8, 8)), transforms.ToTensor()])
    return examples.network(), PICTURES, {"transform": transform}


def opaque_pixels(picture):
    return torch.tensor(np.array(picture.convert("L").resize((8, 8))))[None] / 255


def with_opaque_transform():
    return examples.network(), PICTURES, {"transform": opaque_pixels}


def with_image_size():
    return examples.network(), PICTURES, {"image_size": 8}


def plain_images():
    return examples.network(), [picture.resize((8, 8)) for picture in PICTURES], {}


def objects_around(model, inputs, options):
    """Yield the name of each public object that can hold this model, and a function that makes the object."""

    def calibrator():
        X, y = extract.extract_activations(model, (inputs, LABELS), progress=False, **options)
        return skprobe.ProbeScalingCalibrator(alpha=0.01).fit(X, y)

    def pipeline():
        kept = {name: value for name, value in options.items() if name in ("tokenizer", "transform")}
        return skprobe.calibrated_pipeline(model, calibrator(), **kept)

    yield "Extractor", lambda: extract.Extractor(model, **options).fit(inputs, LABELS)
    yield "Extractor with like", lambda: extract.Extractor(model, **options, like=calibrator()).fit(inputs, LABELS)
    yield "CalibratedModel", lambda: skprobe.CalibratedModel(model, calibrator())
    if isinstance(inputs, list):  # A pipeline takes texts or pictures, and no arrays.
        yield "calibrated_pipeline", pipeline


# Each function returns a model, its inputs, and the options that extract them.
MODELS = [
    keras_model,
    encoder_with_head,
    prompted_model,
    text_classifier,
    image_classifier,
    with_transform,
    with_opaque_transform,
    with_image_size,
    plain_images,
]
