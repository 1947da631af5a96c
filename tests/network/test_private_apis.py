"""Private attributes of torch and Keras that skprobe.network uses, because they have no public equivalent.

If one of these tests fails, a new release of the library has changed the attribute. The message names the code to mend.
"""

import inspect
import os

import pytest
import torch
from torch import nn

from skprobe.network.copies import working_copy
from skprobe.network.placement import offloaded_weight


def gone(attribute, user):
    return f"{attribute} has changed or gone. Mend skprobe.network.{user}."


def test_a_tensor_counts_its_writes():
    tensor = torch.zeros(2)
    before = getattr(tensor, "_version", None)
    tensor.add_(1)
    assert getattr(tensor, "_version", None) != before, gone("Tensor._version", "identity.cache_key")


@pytest.mark.parametrize(
    ("attribute", "register"),
    [("_forward_hooks", "register_forward_hook"), ("_forward_pre_hooks", "register_forward_pre_hook")],
)
def test_a_module_lists_its_hooks(attribute, register):
    module = nn.Identity()
    getattr(module, register)(print)
    assert list(getattr(module, attribute, {}).values()) == [print], gone(attribute, "duplicating and .identity")


@pytest.mark.slow
def test_a_compiled_wrapper_holds_its_module():
    module = nn.Linear(2, 2)
    children = dict(torch.compile(module, backend="eager").named_children())
    assert children == {"_orig_mod": module}, gone("_orig_mod", "duplicating.unwrapped")


@pytest.mark.slow
def test_the_copy_of_a_module_that_was_compiled_in_place_runs_itself():
    module = nn.GRU(2, 2)  # Unlike most modules, a recurrent one takes its compiled function along into a copy.
    module.compile(backend="eager")
    assert callable(getattr(module, "_compiled_call_impl", None)), gone("_compiled_call_impl", "duplicating")
    duplicate = working_copy(module)
    called = []
    duplicate.register_forward_hook(lambda module, args, output: called.append(module))
    duplicate(torch.zeros(1, 2))
    assert called == [duplicate]


@pytest.mark.slow
def test_a_compiled_function_holds_its_original():
    module = nn.Linear(2, 2)
    module.forward = torch.compile(module.forward, backend="eager")
    duplicate = working_copy(module)
    assert getattr(duplicate.forward, "__self__", None) is duplicate, gone("torch._dynamo", "duplicating")


def test_accelerate_keeps_its_hook_on_the_module():
    module = pytest.importorskip("accelerate").cpu_offload(nn.Linear(2, 2), "cpu")
    assert offloaded_weight(module, "weight") is not None, gone("_hf_hook", "placement")


@pytest.mark.filterwarnings("ignore:.*(quantiz|deprecated)")
def test_a_quantized_layer_packs_its_weights():
    layer = torch.ao.nn.quantized.dynamic.Linear(2, 2)
    assert hasattr(layer, "_packed_params"), gone("_packed_params", "padding.rounding_of")


def test_a_keras_model_lets_its_graph_be_run():
    os.environ.setdefault("KERAS_BACKEND", "torch")
    os.environ.setdefault("KERAS_TORCH_DEVICE", "cpu")
    keras = pytest.importorskip("keras")
    graph = getattr(keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)]), "_functional", None)
    assert isinstance(graph, keras.Model), gone("Sequential._functional", "keras_network")
    for name in ("_assert_input_compatibility", "_standardize_inputs", "_run_through_graph"):
        assert callable(getattr(graph, name, None)), gone(f"Functional.{name}", "keras_network")
    parameters = list(inspect.signature(graph._run_through_graph).parameters)
    assert parameters[:2] == ["inputs", "operation_fn"], gone("Functional._run_through_graph", "keras_network")
