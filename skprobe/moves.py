"""Where classes have moved since a release, so that the joblib files of that release still open.

A joblib file names each class and function by the module and the name that it had when the file was written. An import
hook makes the old names in `MOVES` work again. It adds them to a module that still exists, and it makes an empty module
to hold them where the old one is gone.
"""

import importlib
import sys
from collections.abc import Sequence
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

# For each old module: the old name of each class or function, and the full name of what replaces it today.
# A name such as "Class.method" is added to a class that the module still has. A package that is gone needs an entry
# too, which may be empty. A name that the module still defines or imports keeps its present meaning.
MOVES: dict[str, dict[str, str]] = {
    "extract.resident": {"Slot": "extract.model_cache.ModelCacheSlot"},
    "skprobe.cache": {},
    "skprobe.cache.reader": {"CacheStore": "skprobe.storage.cache.reader.CacheStore"},
    "skprobe.evaluation.breakdown": {"Guesses": "skprobe.evaluation.breakdown.TopPredictions"},
    "skprobe.evaluation.contributions": {"Contributions": "skprobe.scoring.contributions.Contributions"},
    "skprobe.network.answering": {
        "Answering": "skprobe.network.verbalizer.Verbalizer",
        "_AnswerHead": "skprobe.network.verbalizer._AnswerHead",
    },
    "skprobe.network.heads": {
        "CurveHead": "skprobe.serving.migration.OldCurveHead",
        "MatrixHead": "skprobe.serving.migration.OldMatrixHead",
        "PlattHead": "skprobe.serving.migration.OldPlattHead",
        "ScaleHead": "skprobe.serving.migration.OldScaleHead",
    },
    "skprobe.network.kept": {"KeptColumns": "skprobe.network.tap.KeptColumns"},
    "skprobe.network.last_token": {
        "_any_token_for_padding": "skprobe.network.padding._any_token_for_padding",
        "_mark_padding": "skprobe.network.padding._mark_padding",
    },
    "skprobe.network.loading.from_factory": {"_OwnTokenizer": "skprobe.preprocessing.texts.FunctionTokenizer"},
    "skprobe.network.loading.images": {
        "PlainImage": "skprobe.images.transforms.PlainTransform",
        "ProcessedImage": "skprobe.images.transforms.ProcessorTransform",
    },
    "skprobe.network.loading.keras_network": {
        "KerasNetwork": "skprobe.network.keras_network.KerasNetwork",
        "_InnerModel": "skprobe.network.keras_network._InnerModel",
        "_Layer": "skprobe.network.keras_network._Layer",
        "_Shared": "skprobe.network.keras_network._Shared",
    },
    "skprobe.network.loading.own_transforms": {
        "OwnTransform": "skprobe.images.transforms.UserTransform",
        "UsersFunction": "skprobe.network.loading.preprocessors.FunctionFromFile",
        "_found_again": "skprobe.network.loading.preprocessors._found_again",
        "_named_transform": "skprobe.network.loading.preprocessors._named_transform",
        "_second_result": "skprobe.network.loading.preprocessors._second_result",
    },
    "skprobe.network.loading.prompts": {"Prompter": "skprobe.preprocessing.prompts.PromptPreprocessor"},
    "skprobe.network.loading.steps": {"Steps": "skprobe.images.transforms.StepsTransform"},
    "skprobe.network.loading.templates": {"Template": "skprobe.preprocessing.prompts.PromptTemplate"},
    "skprobe.network.loading.texts": {"Tokenize": "skprobe.preprocessing.texts.TransformersTokenizer"},
    "skprobe.network.probe_head": {
        "ProbeHead": "skprobe.serving.migration.OldProbeHead",
        "_Probe": "skprobe.serving.migration.OldProbe",
    },
    "skprobe.network.serving": {"CalibratedModel": "skprobe.serving.model.CalibratedModel"},
    "skprobe.plots": {},
    "skprobe.plots.contribution": {
        "ProbeContributionDisplay": "skprobe.reporting.plots.contribution.ProbeContributionDisplay"
    },
    "skprobe.plots.reliability": {"ReliabilityDisplay": "skprobe.reporting.plots.reliability.ReliabilityDisplay"},
    "skprobe.plots.risk_coverage": {"RiskCoverageDisplay": "skprobe.reporting.plots.risk_coverage.RiskCoverageDisplay"},
    # A served probe of version 0.1 holds this method. Its migration needs only the class that the method belonged to.
    "skprobe.probes.mlp": {"MLPProbes._scores": "skprobe.probes.mlp.MLPProbes"},
    "skprobe.probes.neighbors": {"NeighborProbes._scores": "skprobe.probes.neighbors.NeighborProbes"},
    "skprobe.probes.served_linear": {"_LinearRun": "skprobe.probes.served.BatchedLinearProbes"},
}


class _OldNamesFinder(MetaPathFinder):
    """The import hook, which gives each module in `MOVES` a loader that adds its old names."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in MOVES:
            return None
        for finder in sys.meta_path:
            spec = None if finder is self else finder.find_spec(name, path, target)
            # A folder that an old version left behind, with only its __pycache__ in it, has no loader.
            if spec is not None and spec.loader is not None:
                spec.loader = _OldNamesLoader(spec.loader)
                return spec
        return ModuleSpec(name, _OldNamesLoader(None), is_package=True)


class _OldNamesLoader(Loader):
    """Run a module with its own loader, if the module still exists, and then add its old names."""

    def __init__(self, own_loader: Loader | None) -> None:
        self.own_loader = own_loader

    def exec_module(self, module: ModuleType) -> None:
        if self.own_loader is not None:
            assert module.__spec__ is not None
            # Tracebacks and `inspect` ask the loader for the source.
            module.__spec__.loader = self.own_loader
            module.__loader__ = self.own_loader
            self.own_loader.exec_module(module)
        # A new home is imported only when its old name is asked for, so the table cannot cause a circular import.
        vars(module).setdefault("__getattr__", partial(_by_old_name, module.__name__))
        for old_name, full_name in MOVES[module.__name__].items():
            class_name, _, attribute = old_name.rpartition(".")
            if class_name:
                setattr(getattr(module, class_name), attribute, _imported(full_name))


def _by_old_name(module_name: str, old_name: str) -> object:
    """Return what replaces an old name. Python calls this function for a name that the module does not have."""
    if old_name not in MOVES[module_name]:
        raise AttributeError(f"module {module_name!r} has no attribute {old_name!r}")
    return _imported(MOVES[module_name][old_name])


def _imported(full_name: str) -> object:
    module_name, _, name = full_name.rpartition(".")
    return getattr(importlib.import_module(module_name), name)


def install() -> None:
    """Make the old names importable. The hook goes first, so that it also sees the modules that still exist."""
    if not any(isinstance(finder, _OldNamesFinder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _OldNamesFinder())
