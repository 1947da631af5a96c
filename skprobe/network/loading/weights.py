"""Put a checkpoint's weights into a model: find those that fit it, and load all of them or none.

A *table* is a mapping in the checkpoint that holds tensors. The model's weights may be in any table, and their keys may
have any prefix. If several sets of weights fit, one is never chosen in silence.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

from skprobe.messages import listing, option, warn

State = dict[str, torch.Tensor]

_WRAPPERS = ("module", "_orig_mod")  # Data parallelism and AveragedModel add the first to keys, and compile the second.
_USUAL_NAMES = ("state_dict", "model", "model_state_dict", *_WRAPPERS)  # These are in order of preference.
_BATCH_COUNT = "num_batches_tracked"  # Old checkpoints lack this counter of a batch norm, and inference ignores it.
# This matches a part of a key under which training keeps something that is not the network's.
_TRAINING_ONLY = re.compile(
    r"(\w*_)?(loss\w*|criteri\w+|metrics?|acc|accuracy|f1|auroc|(class|pos)_weights?)|n_averaged|epoch|(global_)?step"
)


def load_state(model: nn.Module, state: State, path: Path) -> None:
    """Load the weights from the checkpoint at `path`, or refuse them unless every key and shape fits."""
    own = model.state_dict(keep_vars=True)
    supplied = {id(own[key]) for key in own.keys() & state.keys()}  # Tied weights may be stored under one key only.
    computed = dict(model.named_buffers()).keys() - own.keys()  # The model computes these buffers itself.
    missing = [key for key, value in own.items() if id(value) not in supplied and not key.endswith(_BATCH_COUNT)]
    unexpected = [key for key in state if key not in own and key not in computed]
    reshaped = [
        f"{key} is {tuple(state[key].shape)}, not {tuple(value.shape)}"
        for key, value in own.items()
        if key in state and _has_shape(value) and state[key].shape != value.shape
    ]
    check_fit(path, missing, unexpected, reshaped)
    # The weights go into the model's own state dict, which has metadata. Without that, a state dict is taken for an old
    # version, which some models refuse or convert.
    with_metadata = model.state_dict()
    for key in own:
        if key in state:
            with_metadata[key] = state[key]
        else:
            del with_metadata[key]
    model.load_state_dict(with_metadata, strict=False)


def check_fit(path: Path, missing: Collection[str], unexpected: Collection[str], reshaped: Collection[str]) -> None:
    """Refuse a checkpoint that lacks keys of the model, has others, or has weights of other shapes."""
    keys_by_fault = {"It lacks": missing, "The model has no place for": unexpected, "Shapes differ:": reshaped}
    faults = [f"{fault} {listing(sorted(keys), most=4)}." for fault, keys in keys_by_fault.items() if keys]
    if not faults:
        return
    remedy = "Name the architecture that it was trained with, or build that in a FILE.py:FACTORY."
    if any("pos" in key and "embed" in key for key in reshaped):  # Position embeddings follow the size of the images.
        remedy += f" If only the images' size differs, give that with {option('image_size')}."
    raise ValueError(f"The checkpoint {path} does not fit the model. {' '.join(faults)} {remedy}")


def resize_heads(model: nn.Module, state: State, n_classes: int) -> int:
    """Give each layer that has `n_classes` outputs as many as it has in `state`. Return the new number of classes."""
    new_n_classes = n_classes
    for name, layer in model.named_modules():
        stored = state.get(f"{name}.weight")
        if stored is None or not isinstance(layer, nn.Linear | nn.Conv2d):
            continue
        has_other_outputs = len(layer.weight) == n_classes and len(stored) != n_classes
        if not has_other_outputs or stored.shape[1:] != layer.weight.shape[1:]:
            continue
        new_n_classes = len(stored)
        layer.weight = nn.Parameter(layer.weight.new_empty(stored.shape))
        if layer.bias is not None:
            layer.bias = nn.Parameter(layer.bias.new_empty(new_n_classes))
        if isinstance(layer, nn.Linear):
            layer.out_features = new_n_classes
        else:
            layer.out_channels = new_n_classes
    return new_n_classes


@dataclass(frozen=True)
class _WeightSet:
    """The entries of one table that have one prefix, as a candidate for the model's weights."""

    name: str  # The table's name and the prefix, joined by a dot. The option `weights_key` takes this.
    table: str
    stored_keys: dict[str, str]  # For each key as the model would have it, the key in the table.
    state: State
    n_matching_keys: int  # How many of the model's keys it has.
    n_matching_shapes: int  # How many of those have the right shape.
    has_extra_keys: bool

    @property
    def score(self) -> tuple[int, int]:
        """How well it fits the model. Higher is better."""
        return self.n_matching_keys, self.n_matching_shapes


def choose_weights(
    tables: Mapping[str, State], model: nn.Module, path: Path, key: str | None, earlier_key: str | None
) -> tuple[State, str | None]:
    """Return the weights under the model's own keys, and their name in the file if there was a choice.

    `key` is the user's choice. `earlier_key` is the choice of an earlier extraction, which is repeated if it fits.
    """
    all_sets = list(_weight_sets(tables, model.state_dict()))
    best = _best_fitting(all_sets if key is None else _sets_named(all_sets, key, path))
    chosen = next((weights for weights in best if weights.name == earlier_key), None)
    was_asked_for = key is not None or chosen is not None
    if chosen is None:
        chosen = _choose_usual(best, path)
    if not was_asked_for and chosen.state.keys() <= model.state_dict().keys():
        _check_left_out(tables[chosen.table], chosen, all_sets, path)
    had_choice = key is not None or len(best) > 1
    return chosen.state, chosen.name if had_choice else None


def _weight_sets(tables: Mapping[str, State], own: State) -> Iterator[_WeightSet]:
    """Yield a candidate for each table, and for each prefix in it that leads to a key of the model's `own` state."""
    own_keys = {_without_wrappers(key): key for key in own}
    for table_name, table in tables.items():
        for prefix in _prefixes(table, own_keys):
            stored_keys = _match_keys(table, prefix, own, own_keys)
            state = {key: table[stored_key] for key, stored_key in stored_keys.items()}
            matching = [key for key in state if key in own and not key.endswith(_BATCH_COUNT)]
            yield _WeightSet(
                name=".".join(part for part in (table_name, prefix.removesuffix(".")) if part),
                table=table_name,
                stored_keys=stored_keys,
                state=state,
                n_matching_keys=len(matching),
                # The first axis is not compared, because a head may have another number of classes.
                n_matching_shapes=sum(_shape(state[key])[1:] == _shape(own[key])[1:] for key in matching),
                has_extra_keys=not state.keys() <= own.keys(),
            )


def _without_wrappers(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)


def _prefixes(table: State, own_keys: Collection[str]) -> list[str]:
    """Return the prefixes that are followed by a key of the model, the longest first, and then the empty prefix."""
    prefixes = {""}
    for key in table:
        for dot in re.finditer(r"\.", key):
            if _without_wrappers(key[dot.end() :]) in own_keys:
                prefixes.add(key[: dot.end()])
    return sorted(prefixes, key=lambda prefix: (-len(prefix), prefix))


def _match_keys(table: State, prefix: str, own: State, own_keys: Mapping[str, str]) -> dict[str, str]:
    """Map the key that the model would use to the stored key, for each entry of the table that has the prefix.

    `own_keys` maps each key of the model without its wrappers to the key itself.
    """
    stored_keys = {}
    for stored_key, value in table.items():
        if not stored_key.startswith(prefix):
            continue
        key = stored_key.removeprefix(prefix)
        if key in own:
            stored_keys[key] = stored_key
        elif _without_wrappers(key) in own_keys:
            stored_keys[own_keys[_without_wrappers(key)]] = stored_key
        elif not _is_training_state(key, value):
            stored_keys[key.replace("_orig_mod.", "")] = stored_key
    return stored_keys


def _is_training_state(key: str, value: object) -> bool:
    """Tell whether an entry among the weights is surely not the network's, as an epoch or a loss's class weights."""
    if not isinstance(value, torch.Tensor):
        return "." not in key
    first_part = _without_wrappers(key).partition(".")[0]
    return value.dim() <= 1 and _TRAINING_ONLY.fullmatch(first_part.lower()) is not None


def _has_shape(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value)


def _shape(value: torch.Tensor) -> tuple[int, ...]:
    """Return the shape of an entry of a state dict, which is () for extra state and for a lazy layer's weights."""
    return tuple(value.shape) if _has_shape(value) else ()


def _best_fitting(sets: list[_WeightSet]) -> list[_WeightSet]:
    """Return the distinct sets that fit best. If none fits at all, return the largest, for the error to describe."""
    if not any(weights.n_matching_keys for weights in sets):
        return [max(sets, key=lambda weights: len(weights.state))]
    best_score = max(weights.score for weights in sets)
    best = [weights for weights in sets if weights.score == best_score]
    best = [_without_nested_sets(weights, best) for weights in best]
    exact = [weights for weights in best if not weights.has_extra_keys]
    distinct: dict[tuple[str, frozenset[str]], _WeightSet] = {}
    for weights in exact or best:
        distinct.setdefault((weights.table, frozenset(weights.stored_keys.values())), weights)
    return list(distinct.values())


def _without_nested_sets(weights: _WeightSet, rivals: list[_WeightSet]) -> _WeightSet:
    """Remove from a set the entries of any rival inside it. A network may hold its own average, as under "ema."."""
    if not weights.has_extra_keys:
        return weights
    theirs: set[str] = set()
    for rival in rivals:
        is_another = _without_wrappers(rival.name) != _without_wrappers(weights.name)
        if is_another and rival.table == weights.table and not rival.has_extra_keys:
            theirs.update(rival.stored_keys.values())
    if not theirs:
        return weights
    stored_keys = {key: stored_key for key, stored_key in weights.stored_keys.items() if stored_key not in theirs}
    state = {key: weights.state[key] for key in stored_keys}
    return replace(weights, stored_keys=stored_keys, state=state, has_extra_keys=False)


def _sets_named(sets: list[_WeightSet], key: str, path: Path) -> list[_WeightSet]:
    """Return the best sets that have the parts of `key` in their name. If it is the full name of any, return those."""
    name = key.strip(".")
    named = [weights for weights in sets if f".{name}." in f".{weights.name}." and weights.n_matching_keys]
    if not named:
        names = [weights.name for weights in _best_fitting(sets)]
        raise ValueError(
            f"{path} has no weights for this model under {key!r}. {option('weights_key')} may be {listing(names)}."
        )
    best = _best_fitting(named)
    named_in_full = [weights for weights in best if _without_wrappers(weights.name) == _without_wrappers(name)]
    return named_in_full or best


def _choose_usual(best: list[_WeightSet], path: Path) -> _WeightSet:
    """Choose among sets that fit equally well. If their values differ, take the usual one and warn, or refuse."""
    usual = _most_usual(best, "") or _most_usual(best, _common_suffix(best))
    chosen = usual or best[0]
    others = [weights.name for weights in best if weights is not chosen and not _are_equal(chosen, weights)]
    if not others:
        return chosen
    remedy = f"Choose the one that you serve with {option('weights_key')}."
    if usual is None:
        raise ValueError(
            f"{path} holds several sets of weights that fit the model: {listing([chosen.name, *others])}. {remedy}"
        )
    warn(
        f"{path} holds several sets of weights. Those under {chosen.name or 'no prefix'!r} were taken, and not "
        f"{listing(others)}. {remedy}"
    )
    return chosen


def _most_usual(sets: list[_WeightSet], suffix: str) -> _WeightSet | None:
    """Return the set whose name, without `suffix`, is where trainers most often keep the weights that they train."""
    ranked = []
    for weights in sets:
        name = weights.name.removesuffix(suffix).removesuffix(".")
        parts = name.split(".") if name else []
        if all(part in _USUAL_NAMES for part in parts):
            # The last number ranks a name after the longer names that start with it.
            rank = [*map(_USUAL_NAMES.index, parts), len(_USUAL_NAMES)]
            ranked.append((rank, weights))
    if not ranked:
        return None
    _, most_usual = min(ranked, key=lambda pair: pair[0])
    return most_usual


def _common_suffix(sets: list[_WeightSet]) -> str:
    """Return the last parts that all the names share, such as "net" for "model.net" and "ema.module.net"."""
    parts = sets[0].name.split(".")
    for start in range(len(parts)):
        suffix = ".".join(parts[start:])
        if all(f".{weights.name}".endswith(f".{suffix}") for weights in sets):
            return suffix
    return ""


def _are_equal(first: _WeightSet, second: _WeightSet) -> bool:
    """Tell whether `second` has every tensor of `first`, with the same values."""
    for key, value in first.state.items():
        other = second.state.get(key)
        if torch.is_tensor(value) and not (isinstance(other, torch.Tensor) and torch.equal(value, other)):
            return False
    return True


def _check_left_out(table: State, chosen: _WeightSet, all_sets: list[_WeightSet], path: Path) -> None:
    """Warn of tensors outside the chosen prefix, which may be part of the classifier. Refuse any that fit as a head."""
    explained: set[str] = set()  # These keys belong to the chosen weights, or to another copy of the network.
    for weights in all_sets:
        if weights.table == chosen.table and weights.n_matching_keys == chosen.n_matching_keys:
            explained.update(weights.stored_keys.values())
    left_out = [key for key, value in table.items() if key not in explained and _may_be_weights(key, value)]
    if not left_out:
        return
    found = f"{path} holds the model's weights under {chosen.name!r}, and also"
    remedy = (
        "If those take part in a prediction, build the whole network in a FILE.py:FACTORY. If only training used "
        f"them, say so with {option('weights_key', chosen.name)}."
    )
    matrices = [value for value in chosen.state.values() if len(_shape(value)) == 2]
    if matrices:
        n_outputs = len(matrices[-1])
        further_layers = [key for key in left_out if _shape(table[key])[1:] == (n_outputs,)]
        if further_layers:
            raise ValueError(f"{found} {listing(further_layers, 4)}, which would fit after its last layer. {remedy}")
    warn(f"{found} {listing(left_out, 4)}, which are left out. {remedy}")


def _may_be_weights(key: str, value: object) -> bool:
    """Tell whether an entry is a tensor, and no part of its key names a loss, a metric or a counter."""
    return isinstance(value, torch.Tensor) and not any(map(_TRAINING_ONLY.fullmatch, key.lower().split(".")))
