"""Find a model's weights in a checkpoint, under any nest and prefix, and never choose among several in silence."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from skprobe.messages import listing, warn
from skprobe.network.loading.weights import State

_OPTION = "--weights-key (weights_key=)"
_WRAPPERS = ("module", "_orig_mod")  # Of data parallelism and AveragedModel, and of torch.compile.
_USUAL = ("state_dict", "model", "model_state_dict", *_WRAPPERS)  # In order of preference.
# What training keeps in a state dict beside the network, by the key's first part.
_BOOKKEEPING = re.compile(
    r"(\w*_)?(loss\w*|criteri\w+|metrics?|acc|accuracy|f1|auroc|(class|pos)_weights?)|n_averaged|epoch|(global_)?step"
)


@dataclass(frozen=True)
class _Candidate:
    name: str  # The nests and the prefix, joined by dots.
    table: str
    sources: dict[str, str]  # For each key as the model would have it, the key in the table.
    state: State
    fit: tuple[int, int, bool]  # The model's keys that it has, those of the right shape, and whether it has no others.

    def preference(self, wrapper: str) -> list[int] | None:
        """None unless this is where a trainer keeps the weights that it trains."""
        name = self.name.removesuffix(wrapper).removesuffix(".")
        parts = name.split(".") if name else []
        return [*map(_USUAL.index, parts), len(_USUAL)] if set(parts) <= set(_USUAL) else None


def choose(
    tables: Mapping[str, State], model: nn.Module, path: Path, key: str | None, earlier_key: str | None
) -> tuple[State, str | None]:
    """The weights under the model's own keys, and their name in the file if others might have been taken."""
    every = list(_candidates(tables, model.state_dict()))
    named = every if key is None else _named(every, key, path)
    best = _best(named)
    chosen = next((candidate for candidate in best if candidate.name == earlier_key), None) or _among(best, path)
    _check_rest(
        tables[chosen.table], chosen, every, model, path, is_asked_for=key is not None or chosen.name == earlier_key
    )
    return chosen.state, chosen.name if key is not None or len(best) > 1 else None


def _bare(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)


def _candidates(tables: Mapping[str, State], wanted: State) -> Iterator[_Candidate]:
    own_keys = {_bare(key): key for key in wanted}
    for place, table in tables.items():
        for prefix in _prefixes(table, own_keys):
            inner = {key.removeprefix(prefix): key for key in table if key.startswith(prefix)}
            sources = {
                key if key in wanted else own_keys.get(_bare(key), key.replace("_orig_mod.", "")): source
                for key, source in inner.items()
                if _bare(key) in own_keys or not _is_bookkeeping(key, table[source])
            }
            state = {key: table[source] for key, source in sources.items()}
            name = ".".join(filter(None, [place, prefix.removesuffix(".")]))
            yield _Candidate(name, place, sources, state, _fit(state, wanted))


def _prefixes(table: State, own_keys: Mapping[str, str]) -> list[str]:
    """Those that lead to a key of the model, the longest first."""
    found = {""}
    for key in table:
        starts = [dot.end() for dot in re.finditer(r"\.", key)]
        found.update(key[:start] for start in starts if _bare(key[start:]) in own_keys)
    return sorted(found, key=lambda prefix: (-len(prefix), prefix))


def _is_bookkeeping(key: str, value: Any) -> bool:
    if not torch.is_tensor(value):
        return "." not in key
    return value.dim() <= 1 and _BOOKKEEPING.fullmatch(_bare(key).partition(".")[0].lower()) is not None


def _fit(state: State, wanted: State) -> tuple[int, int, bool]:
    shared = [key for key in state if key in wanted and not key.endswith("num_batches_tracked")]
    # The first axis is left out, as a head may have another number of classes.
    alike = sum(_shape(state[key])[1:] == _shape(wanted[key])[1:] for key in shared)
    return len(shared), alike, state.keys() <= wanted.keys()


def _shape(value: Any) -> tuple[int, ...]:
    return tuple(value.shape) if torch.is_tensor(value) and not nn.parameter.is_lazy(value) else ()


def _best(candidates: list[_Candidate]) -> list[_Candidate]:
    """Those that fit best, each set of entries once. One that only adds another's entries to its own is that one."""
    fit = max(candidate.fit[:2] for candidate in candidates)
    if fit[0] == 0:
        return [max(candidates, key=lambda candidate: len(candidate.state))]
    best = [candidate for candidate in candidates if candidate.fit[:2] == fit]
    best = [_without_others(candidate, best) for candidate in best]
    distinct: dict[Any, _Candidate] = {}
    for candidate in [candidate for candidate in best if candidate.fit[2]] or best:
        distinct.setdefault((candidate.table, frozenset(candidate.sources.values())), candidate)
    return list(distinct.values())


def _without_others(candidate: _Candidate, rivals: list[_Candidate]) -> _Candidate:
    """A network may hold its own average, as under "ema."."""
    theirs = {
        source
        for rival in rivals
        if rival.table == candidate.table and rival.fit[2] and _bare(rival.name) != _bare(candidate.name)
        for source in rival.sources.values()
    }
    if candidate.fit[2] or not theirs:
        return candidate
    sources = {key: source for key, source in candidate.sources.items() if source not in theirs}
    state = {key: candidate.state[key] for key in sources}
    return _Candidate(candidate.name, candidate.table, sources, state, (*candidate.fit[:2], True))


def _named(candidates: list[_Candidate], key: str, path: Path) -> list[_Candidate]:
    """Those with these parts in their name. A key that names the model's weights in full means only those."""
    parts = f".{key.strip('.')}."
    named = [candidate for candidate in candidates if parts in f".{candidate.name}." and candidate.fit[0]]
    if not named:
        names = [candidate.name for candidate in _best(candidates)]
        raise ValueError(f"{path} has no weights for this model under {key!r}. {_OPTION} may be {listing(names)}.")
    best = _best(named)
    return [candidate for candidate in best if _bare(candidate.name) == _bare(key.strip("."))] or best


def _among(best: list[_Candidate], path: Path) -> _Candidate:
    usual = _usual(best, "") or _usual(best, _shared_ending(best))
    first = (usual or best)[0]
    others = [candidate.name for candidate in best if candidate is not first and not _are_equal(first, candidate)]
    if others and not usual:
        raise ValueError(
            f"{path} holds several sets of weights that fit the model: {listing([first.name, *others])}. Choose "
            f"the one that you serve with {_OPTION}."
        )
    if others:
        warn(
            f"{path} holds several sets of weights. Those under {first.name or 'no prefix'!r} were taken, and not "
            f"{listing(others)}. Choose the one that you serve with {_OPTION}."
        )
    return first


def _usual(candidates: list[_Candidate], wrapper: str) -> list[_Candidate]:
    usual = [each for each in candidates if each.preference(wrapper) is not None]
    return sorted(usual, key=lambda each: each.preference(wrapper) or [])


def _shared_ending(candidates: list[_Candidate]) -> str:
    """The prefix that a wrapper module gives every copy: "net", in "model.net" and "ema.module.net"."""
    parts = candidates[0].name.split(".")
    endings = (".".join(parts[start:]) for start in range(len(parts)))
    return next((end for end in endings if all(f".{each.name}".endswith(f".{end}") for each in candidates)), "")


def _are_equal(first: _Candidate, second: _Candidate) -> bool:
    tensors = [(value, second.state.get(key)) for key, value in first.state.items() if torch.is_tensor(value)]
    return all(torch.is_tensor(other) and torch.equal(value, other) for value, other in tensors)


def _check_rest(
    table: State, chosen: _Candidate, every: list[_Candidate], model: nn.Module, path: Path, is_asked_for: bool
) -> None:
    """Tensors outside the prefix may belong to the classifier, as a head after a backbone does."""
    fitting = [each for each in every if each.table == chosen.table and each.fit[0] == chosen.fit[0]]
    used = {source for candidate in fitting for source in candidate.sources.values()}
    rest = [key for key, value in table.items() if key not in used and not _is_kept_by_training(key, value)]
    if not rest or is_asked_for or chosen.state.keys() - model.state_dict().keys():
        return
    matrices = [value for value in chosen.state.values() if len(_shape(value)) == 2]
    follows = [key for key in rest if matrices and _shape(table[key])[1:] == _shape(matrices[-1])[:1]]
    found = f"{path} holds the model's weights under {chosen.name!r}, and also {listing(follows or rest, 4)}"
    remedy = (
        "If those take part in a prediction, build the whole network in a FILE.py:FACTORY. If only training used "
        f"them, say so with --weights-key {chosen.name} (weights_key=)."
    )
    if follows:
        raise ValueError(f"{found}, which would fit after its last layer. {remedy}")
    warn(f"{found}, which are left out. {remedy}")


def _is_kept_by_training(key: str, value: Any) -> bool:
    parts = key.lower().split(".")
    return not torch.is_tensor(value) or any(_BOOKKEEPING.fullmatch(part) for part in parts)
