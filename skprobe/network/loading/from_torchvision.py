"""torchvision:NAME, or torchvision:NAME.WEIGHTS for other weights than the default."""

import difflib
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from skprobe.common.extras import require
from skprobe.messages import listing
from skprobe.network.loading.images import as_json
from skprobe.network.loading.loaded import LoadedModel
from skprobe.network.loading.names import own_names
from skprobe.network.loading.weights import State, load_state, read_state, resize_heads, without_prefixes


def from_torchvision(name: str, checkpoint: Path | None) -> LoadedModel:
    models = require("torchvision").models
    architecture, _, version = name.lower().partition(".")
    published = _published(models, architecture, version.upper() or "DEFAULT")
    categories = published.meta["categories"]
    n_classes = len(categories)
    if checkpoint is None:
        try:
            with redirect_stdout(sys.stderr):
                model = models.get_model(architecture, weights=published)
        except (OSError, RuntimeError) as error:
            raise OSError(
                f"The weights of torchvision:{name} could not be downloaded ({error}). Check the connection, or "
                f"fetch {published.url} and give that file with --weights."
            ) from error
    else:
        state = read_state(checkpoint)
        model = models.get_model(architecture, weights=None, **_options(architecture, published, state))
        state = without_prefixes(state, model)
        n_classes = resize_heads(model, state, n_classes)
        load_state(model, state, checkpoint)
    names, aliases = own_names(categories) if n_classes == len(categories) else (None, None)
    transform = published.transforms()
    settings = {key: getattr(transform, key) for key in ("resize_size", "crop_size", "mean", "std")}
    return LoadedModel(
        model.eval(),
        class_names=names,
        class_aliases=aliases,
        prepare_image=transform,
        preprocessing=as_json({"kind": "torchvision", "interpolation": transform.interpolation.value, **settings}),
    )


def _published(models: Any, architecture: str, version: str) -> Any:
    classifiers = models.list_models(module=models)
    if architecture not in classifiers:
        close = difflib.get_close_matches(architecture, classifiers, n=5) or classifiers
        raise ValueError(f"torchvision has no image classifier {architecture!r}. It has: {listing(close)}.")
    versions = models.get_model_weights(architecture).__members__
    if version not in versions:
        raise ValueError(f"torchvision's {architecture} has no weights {version!r}. It has: {listing(versions)}.")
    return versions[version]


def _options(architecture: str, published: Any, state: State) -> dict[str, Any]:
    """What torchvision sets only when it loads its own weights, which fine-tuning starts from."""
    if architecture in ("googlenet", "inception_v3"):
        has_auxiliary = any("aux" in key.lower() for key in state)
        return {"transform_input": True, "aux_logits": has_auxiliary, "init_weights": False}
    return {"image_size": published.meta["min_size"][0]} if architecture.startswith("vit_") else {}
