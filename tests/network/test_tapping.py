"""The features and logits are the network's own, however it is written."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from skprobe.network.copies import working_copy
from skprobe.network.inputs import Inputs
from skprobe.network.plan import make_plan
from skprobe.network.tap import TappedNetwork
from tests.synthetic import small_cnn


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def tapped(model, *args, blocks="auto", budget=64, **kwargs):
    twin = working_copy(model)
    plan = make_plan(twin, Inputs(args, kwargs), blocks, budget)
    return TappedNetwork(twin, plan.taps, plan.output, plan.logits_block)


class Written(nn.Module):
    """Some layers, and a function of them and the inputs."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, *args):
        return self.function(self, *args)


def test_an_in_place_relu_does_not_overwrite_a_block():
    model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Linear(8, 3)), torch.randn(5, 4)
    (features,), _ = tapped(model, x, blocks="0")(x)
    assert features.min() < 0
    assert_close(features, model[0](x))


def test_a_module_that_runs_twice_gives_two_blocks():
    model = Written(lambda m, x: m.head(m.step(m.step(x))), step=nn.Linear(4, 4), head=nn.Linear(4, 3))
    x = torch.randn(5, 4)
    assert_close(tapped(model, x, blocks="step")(x)[0], [model.step(x), model.step(model.step(x))])


@pytest.mark.parametrize(
    ("wrap", "key"),
    [
        (lambda x: (x, None, x * 2), 0),
        (lambda x: (x.sum(), x), 1),
        (lambda x: {"loss": x.sum(), "hidden": x * 2, "logits": x}, "logits"),
    ],
    ids=["tuple", "loss first", "dict"],
)
def test_blocks_and_models_may_return_containers(wrap, key):
    block = Written(lambda m, x: wrap(m.layer(x)), layer=nn.Linear(4, 6))
    model = Written(lambda m, x: wrap(m.head(m.block(x)[key])), block=block, head=nn.Linear(6, 3))
    x = torch.randn(5, 4)
    assert_close(tapped(model, x, blocks="block")(x), ([block.layer(x)], model(x)[key]))


@pytest.mark.parametrize("channels_last", [False, True])
def test_channels_are_found_when_all_axes_are_as_long(channels_last):
    order = (0, 2, 3, 1) if channels_last else (0, 1, 2, 3)
    block = Written(lambda m, x: m.conv(x).permute(order).contiguous().relu(), conv=nn.Conv2d(1, 6, 1))
    model, x = nn.Sequential(block, nn.Flatten(), nn.Linear(216, 3)), torch.randn(2, 1, 6, 6)
    assert_close(tapped(model, x, budget=6)(x)[0], [block.conv(x).relu().mean((2, 3))])


def test_swin_is_channels_last_when_all_axes_are_as_long():
    swin = pytest.importorskip("torchvision").models.SwinTransformer([4, 4], 8, [2], [1], [4, 4]).eval()
    x = torch.randn(2, 3, 32, 32)
    assert_close(tapped(swin, x, budget=8)(x)[0][-1], swin.features(x).mean((1, 2)))


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_sentences_features_do_not_depend_on_its_batch(side):
    transformers = pytest.importorskip("transformers")
    config = transformers.RobertaConfig(
        hidden_size=8, num_hidden_layers=2, num_attention_heads=2, intermediate_size=8, vocab_size=50
    )
    model, ids = transformers.RobertaForSequenceClassification(config), torch.randint(3, 50, (2, 8))
    ids[0, slice(5) if side == "left" else slice(3, None)] = config.pad_token_id
    batch = {"input_ids": ids, "attention_mask": (ids != config.pad_token_id).long(), "labels": torch.tensor([0, 1])}
    network, alone = tapped(model, **batch), ids[:1, batch["attention_mask"][0] == 1]
    features, logits = network(**batch)
    states = model.eval()(alone, output_hidden_states=True).hidden_states[1:]
    assert_close([block[:1] for block in features], [state.mean(1) for state in states])
    assert_close(logits, model(**batch).logits)


@pytest.mark.filterwarnings("ignore:.*nested", "ignore:enable_nested_tensor")
@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("longest", [4, 6])
def test_torchs_transformer_encoder(batch_first, longest):
    def run(m, ids):
        x = m.embed(ids if batch_first else ids.T)
        return m.head(m.encoder(x, src_key_padding_mask=ids == 0).select(int(batch_first), 0))

    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=batch_first), 2)
    model = Written(run, embed=nn.Embedding(20, 8), encoder=encoder, head=nn.Linear(8, 3)).eval()
    ids = torch.randint(1, 20, (3, 6))
    ids[0, 2:] = ids[:, longest:] = 0
    network = tapped(model, ids)
    features, logits = network(ids)
    assert [tap.name for tap in network.taps] == ["encoder.layers.0", "encoder.layers.1"]
    assert_close(features[1][0], encoder(model.embed(ids[0, :2])).mean(0))
    assert_close(logits, model(ids))


@pytest.mark.parametrize("wrap", [nn.DataParallel, lambda model: torch.compile(model, backend="eager")])
def test_wrappers_change_neither_names_nor_features(wrap):
    x, wrapped = torch.randn(3, 1, 8, 8), small_cnn()
    wrapped[1] = wrap(wrapped[1])
    plain, network = tapped(small_cnn(), x), tapped(wrap(wrapped).cpu(), x)
    assert network.taps == plain.taps
    assert_close(network(x), plain(x))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("wrap", [lambda model: model, nn.DataParallel])
def test_torchscript_is_refused(wrap):
    with pytest.raises(TypeError, match="TorchScript"):
        working_copy(wrap(torch.jit.script(nn.Linear(2, 2))))


def test_a_model_in_train_mode_runs_in_eval_mode_and_is_left_as_it_was():
    model, x = small_cnn(dropout=0.5), torch.randn(4, 1, 8, 8)
    before = copy.deepcopy(model.state_dict())
    network = tapped(model, x)
    logits = network(x)[1]
    network.double()
    assert all(m.training and not m._forward_hooks and not m._forward_pre_hooks for m in model.modules())
    assert_close(model.state_dict(), before)
    assert_close(logits, model.eval()(x))


def test_threads_keep_their_own_rows():
    model, batches = small_cnn(), list(torch.randn(2, 3, 1, 8, 8))
    network, barrier = tapped(model, batches[0]), threading.Barrier(2, timeout=30)
    expected = [network(x) for x in batches]

    def meet(*_):
        barrier.wait()

    network.model[1].register_forward_pre_hook(meet)
    with ThreadPoolExecutor(2) as pool:
        assert_close(list(pool.map(network, batches)), expected)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda network: pickle.loads(pickle.dumps(network))])
def test_a_tapped_network_can_be_copied(duplicate):
    x = torch.randn(3, 1, 8, 8)
    network = tapped(small_cnn(), x)
    assert_close(duplicate(network)(x), network(x))


@pytest.mark.parametrize("ending", [nn.Softmax(1), Written(lambda m, x: x.softmax(-1))])
def test_a_softmax_ending_gives_the_logits_before_it(ending):
    model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3), ending), 5000 * torch.randn(9, 4)
    assert model(x).min() == 0
    assert_close(tapped(model, x)(x)[1], model[:3](x))


def test_a_softmax_of_no_modules_output_gives_log_probabilities():
    model, x = Written(lambda m, x: (m.head(x) / 2).softmax(1), head=nn.Linear(4, 3)), torch.randn(5, 4)
    assert_close(tapped(model, x)(x)[1], model(x).log())


def test_one_sigmoid_gives_two_logits():
    model = Written(lambda m, x: m.head(x).sigmoid().squeeze(), head=nn.Linear(4, 1))
    x = 500 * torch.randn(5, 4)
    assert_close(tapped(model, x)(x)[1], torch.cat([torch.zeros(5, 1), model.head(x)], 1))


def test_several_sigmoids_give_the_logits_before_them():
    model, x = nn.Sequential(nn.Linear(4, 3), nn.Sigmoid()), torch.randn(2, 4)
    assert_close(tapped(model, x)(x)[1], model[0](x))


class MaskedText(nn.Module):
    """Its mask marks the padding, and leaves out the class tokens that it puts first."""

    def __init__(self, class_tokens=0):
        super().__init__()
        self.prefix, self.embedding, self.head = (class_tokens, 0), nn.Embedding(9, 8), nn.Linear(8, 2)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2, None, False)

    def forward(self, ids, mask):
        ids, mask = nn.functional.pad(ids, self.prefix, value=1), nn.functional.pad(mask, self.prefix)
        return self.head(self.encoder(self.embedding(ids), src_key_padding_mask=mask)[:, 0])


@pytest.mark.parametrize("class_tokens", [0, 1])
def test_the_mask_that_the_encoder_is_given_is_believed(class_tokens):
    model, ids = MaskedText(class_tokens).eval(), torch.tensor([[3, 4, 0, 0, 0], [5, 6, 7, 8, 0]])
    expected = model.encoder(model.embedding(torch.tensor([[1] * class_tokens + [3, 4]]))).mean(dim=1)
    assert_close(tapped(model, ids, ids == 0)(ids, ids == 0)[0][-1][:1], expected)


@pytest.mark.parametrize(
    "ending",
    [lambda z: z.sigmoid()[:, 0], lambda z: z.sigmoid().ravel(), lambda z: torch.cat([0 * z, z], 1).softmax(1)[:, 1]],
)
def test_one_probability_is_never_taken_for_a_logit(ending):
    class Binary(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(3, 1)

        def forward(self, x):
            return ending(self.layer(x))

    model, x = Binary(), torch.randn(4, 3)
    assert_close(tapped(model, x)(x)[1].softmax(dim=1)[:, 1], model(x))
