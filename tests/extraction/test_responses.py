"""Scoring and generating responses, against plain calls of tiny language models."""

import json
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import log_expit

from extract import Extractor, extract_activations
from extract.references import matches_reference
from skprobe import load_cache
from skprobe.messages import CalibrationWarning
from skprobe.network.scorer import ResponseScorer
from skprobe.storage.cache.writer import CacheWriter
from tests.language_models import TEXTS, language_model, tiny_tokenizer, tokenizers, transformers

PROMPT = "Q: {question}\nA:"
RESPONSES = ["good", "", "a good film and a joy", "not bad", "dull", "bad"]
TABLE = pd.DataFrame({"question": TEXTS, "response": RESPONSES, "correct": [1, 0, 1, 1, 0, 0]})
TOKENIZER = tiny_tokenizer()
FAMILIES = ["gpt2", "llama", "gemma2", "opt", "cohere", "t5", "bart"]  # gemma2 caps its logits, and cohere scales them.


def tiny(family):
    """Return a tiny model that writes only tokens that the tokenizer has, and does not just repeat the last one."""
    return language_model(
        family, vocab_size=len(TOKENIZER), **({} if family == "t5" else {"tie_word_embeddings": False})
    )


def extract(model, data=TABLE, out=None, **options):
    if "like" not in options:
        options.setdefault("prompt", PROMPT)
        if "generate" not in options and isinstance(data, pd.DataFrame):
            options.setdefault("response_column", "response")
    options.setdefault("tokenizer", TOKENIZER)
    return extract_activations(model, data, out, dtype="float32", progress=False, **options)


def encode(text):
    return TOKENIZER(text, add_special_tokens=False)["input_ids"]


def prompt_tokens(model, question, chat):
    text = PROMPT.format(question=question)
    if chat:
        messages = [{"role": "user", "content": text}]
        return encode(TOKENIZER.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))
    return [0, *encode(text), 2] if model.config.is_encoder_decoder else [0, *encode(text)]


def decoder_start(model):
    return [model.config.decoder_start_token_id, 0]


@torch.no_grad()
def own_result(model, question, response, chat=False):
    """Return transformers' own output for one row, the response's number of tokens, and its log-probability."""
    prompt = prompt_tokens(model, question, chat)
    is_seq2seq = model.config.is_encoder_decoder
    scored = [*encode(response), 2] if chat or is_seq2seq else encode(f" {response}".rstrip() + "\n")
    if is_seq2seq:
        start = decoder_start(model)
        decoder_ids = torch.tensor([[*start, *scored][:-1]])
        labels = torch.tensor([[-100] * (len(start) - 1) + scored])
        result = model(torch.tensor([prompt]), decoder_input_ids=decoder_ids, labels=labels)
    else:
        labels = torch.tensor([[-100] * len(prompt) + scored])
        result = model(torch.tensor([prompt + scored]), labels=labels, output_hidden_states=True)
    return result, len(scored), -float(result.loss) * len(scored)


@torch.no_grad()
def own_response(model, question, chat, max_tokens):
    """Write the likeliest token, one at a time, with no cache and no batch."""
    prompt = prompt_tokens(model, question, chat)
    written = []
    while len(written) < max_tokens and 2 not in written:
        if model.config.is_encoder_decoder:
            logits = model(torch.tensor([prompt]), decoder_input_ids=torch.tensor([decoder_start(model) + written]))
        else:
            logits = model(torch.tensor([prompt + written]))
        written.append(int(logits.logits[0, -1].argmax()))
    text = TOKENIZER.decode(written, skip_special_tokens=True)
    if not chat and not model.config.is_encoder_decoder:
        text = text.partition("\n")[0]
    return text.replace("\0", "").replace("\r", "\n").strip()


def log_probabilities(X):
    return log_expit(X.logits[:, 1] - X.logits[:, 0])


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_logit_is_transformers_own_log_probability_in_any_batch(family, chat, monkeypatch):
    model = tiny(family)
    if family == "bart":
        model.final_logits_bias.normal_()
    expected = [own_result(model, *row, chat)[2] for row in zip(TEXTS, RESPONSES, strict=True)]
    X, y = extract(model, chat=chat)
    np.testing.assert_allclose(log_probabilities(X), expected, rtol=1e-5)
    assert y.tolist() == TABLE.correct.tolist()

    monkeypatch.setattr("skprobe.network.scorer._LOGITS_PER_CHUNK", 3 * model.config.vocab_size)
    in_chunks, _ = extract(model, TABLE[::-1], chat=chat, batch_size=2 if chat else 1)
    np.testing.assert_allclose(in_chunks.to_numpy()[::-1], X.to_numpy(), rtol=1e-4, atol=1e-4)


def test_a_chat_template_that_opens_a_thought_gets_a_warning():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = TOKENIZER.chat_template.replace("<bot>", "<bot><think>")
    with pytest.warns(CalibrationWarning, match="begins every reply with <think>"):
        extract(tiny("llama"), chat=True, tokenizer=tokenizer)

    tokenizer.chat_template = TOKENIZER.chat_template.replace("<bot>", "<bot><think></think>")
    with warnings.catch_warnings():
        warnings.simplefilter("error", CalibrationWarning)
        extract(tiny("llama"), chat=True, tokenizer=tokenizer)


def test_blocks_hold_the_response_alone():
    model = tiny("llama")
    X, _ = extract(model, blocks=["layers.1.*", "statistics"])
    for row, (question, response) in enumerate(zip(TEXTS, RESPONSES, strict=True)):
        result, n_tokens, total = own_result(model, question, response)
        states = result.hidden_states[1][0, -n_tokens:]
        text = states[:-1] if response else states
        for name, expected in {"mean": text.mean(0), "last": text[-1], "end": states[-1]}.items():
            np.testing.assert_allclose(X.block(f"layers.1.{name}")[row], expected, atol=1e-4)

        logits = result.logits[0, -n_tokens - 1 : -1]
        tokens = torch.tensor(encode(f" {response}".rstrip() + "\n"))
        surprise = torch.nn.functional.cross_entropy(logits, tokens, reduction="none")
        both = torch.stack([surprise, torch.distributions.Categorical(logits=logits).entropy()], dim=1)
        gap = (surprise + logits.log_softmax(1).amax(1)).sum()
        expected = [*both.mean(0), *both.amax(0), *both[0], *both[-1], -total, gap, np.log(n_tokens)]
        np.testing.assert_allclose(X.block("statistics")[row], expected, atol=1e-4)


def test_log_odds_keep_their_digits_near_certainty():
    model = tiny("bart")
    model.final_logits_bias[0, 2] = 60
    X, _ = extract(model)
    logits = own_result(model, TEXTS[1], "")[0].logits[0, -1].double()
    expected = logits[2] - torch.cat([logits[:2], logits[3:]]).logsumexp(0)
    assert expected > 45
    assert X.logits[1].tolist() == pytest.approx([0, float(expected)], rel=1e-5)


def test_the_output_layer_sees_only_chunks_of_responses():
    model = tiny("llama")
    scorer = ResponseScorer(model, None)
    scorer.tokens_per_chunk = 5
    seen = []
    scorer.lm.lm_head.register_forward_hook(lambda _, args, logits: seen.append(logits[..., 0].numel()))
    ids = torch.randint(6, 300, (4, 30), generator=torch.Generator().manual_seed(0))
    scorer(ids, torch.ones_like(ids), (torch.arange(30) >= 27).expand(4, -1))
    assert seen == [5, 5, 2]


def test_a_model_whose_logits_depend_on_their_neighbours_is_refused():
    model = tiny("llama")
    model.lm_head.register_forward_hook(lambda _, args, logits: logits.cumsum(1))
    with pytest.warns(UserWarning, match="depends on its batch"), pytest.raises(ValueError, match="model's own logits"):
        extract(model)


def test_a_model_that_sees_later_tokens_is_refused():
    with pytest.raises(ValueError, match="sees the tokens that it is to predict"):
        extract(tiny("bert"))


def test_a_response_that_is_too_long_is_refused_before_the_model_runs():
    model = tiny("llama")
    calls = []
    model.lm_head.register_forward_hook(lambda *_: calls.append(1))
    with pytest.raises(ValueError, match="the response that starts 'good good"):
        extract(model, [("bad", "dull")] * 2000 + [("bad", "good " * 100)], task="responses", batch_size=4)
    assert calls == []


@pytest.mark.parametrize(
    ("prompt", "separator"),
    [('{question} {{"a": "', ""), ("{question} <a>", ""), ("{question} $", ""), ('"{question}"', " ")],
)
def test_no_space_follows_what_opens_a_response(prompt, separator):
    model = tiny("llama")
    X, _ = extract(model, TABLE[:1], prompt=prompt)
    given = [0, *encode(prompt.format(question=TEXTS[0]))]
    scored = encode(f"{separator}good\n")
    loss = model(torch.tensor([given + scored]), labels=torch.tensor([[-100] * len(given) + scored])).loss
    assert log_probabilities(X)[0] == pytest.approx(-loss.item() * len(scored), rel=1e-5)


def test_responses_that_pandas_made_numbers_get_a_warning():
    with pytest.warns(CalibrationWarning, match="not texts, such as 2.0"):
        extract(tiny("llama"), TABLE[:2].assign(response=[2, 1.5]))


def test_responses_that_the_tokenizer_cannot_spell_get_a_warning():
    vocabulary = {word: number for number, word in enumerate(["<s>", "<pad>", "</s>", "<unk>", "a", "good", "bad"])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", unk_token="<unk>")
    table = TABLE[:2].assign(question=["good", "bad"], response=["good", "北京"])
    with pytest.warns(CalibrationWarning, match="50.0% of the responses, such as '北京'"):
        extract(tiny("llama"), table, tokenizer=tokenizer, prompt="{question}")


def test_a_long_field_is_cut_and_a_response_never():
    model = tiny("gpt2")
    table = pd.DataFrame({"question": ["good " * 100, "bad"], "response": ["a joy", "good " * 20 + "film"]})
    X, _ = extract(model, table, max_length=40)
    assert np.exp(X.block("statistics")[:, -1]).round().tolist() == [3, 22]
    with pytest.raises(ValueError, match="A response is never cut"):
        extract(model, table, max_length=24)


def test_the_space_before_a_response_may_end_the_prompt():
    model = tiny("llama")
    assert np.array_equal(extract(model, prompt=PROMPT + " ")[0].logits, extract(model)[0].logits)


def test_labels_groups_and_pairs():
    model = tiny("llama")
    table = TABLE.assign(question=TEXTS[:3] * 2, correct=["yes", "No", "TRUE", "right", "false", "wrong"])
    X, y = extract(model, table)
    assert y.tolist() == [1, 0, 1, 1, 0, 0]
    assert X.class_names == ["wrong", "right"]
    assert len(set(X.groups)) == 3
    assert X.groups[:3].tolist() == X.groups[3:].tolist()

    pairs = list(zip(table.question, table.response, strict=True))
    from_pairs, same_y = extract(model, (pairs, y == 1), like=X)
    assert np.array_equal(from_pairs.to_numpy(), X.to_numpy())
    assert (from_pairs.groups.tolist(), same_y.tolist()) == (X.groups.tolist(), y.tolist())
    extractor = Extractor(model, tokenizer=TOKENIZER, prompt=PROMPT, response_column="response")
    assert np.allclose(extractor.fit(table.iloc[:, :2], y).transform(table.iloc[:, :2]).logits, X.logits)


@pytest.mark.parametrize(("family", "chat"), [("gpt2", False), ("gemma2", True), ("t5", False), ("bart", False)])
def test_generating_is_greedy_and_equals_scoring_the_same_text(family, chat):
    model = tiny(family)
    model.generation_config.update(do_sample=True, repetition_penalty=5.0, no_repeat_ngram_size=1, num_beams=2)
    X, y = extract(model, generate=5, chat=chat, batch_size=4)
    assert y is None  # The table's labels are those of other responses.
    assert X.responses.tolist() == [own_response(model, question, chat, 5) for question in TEXTS]
    scored, _ = extract(model, TABLE.assign(response=X.responses), like=X, response_column="response")
    np.testing.assert_allclose(scored.to_numpy(), X.to_numpy(), rtol=1e-4, atol=1e-4)


def test_a_new_line_ends_a_generated_response():
    model = tiny("llama")
    with torch.no_grad():  # The layers add nothing, so each token decides the next one alone.
        for weight in model.model.layers.parameters():
            weight.zero_()
        model.lm_head.weight.zero_()
        chain = encode(": good\n film")
        model.model.embed_tokens.weight[chain] = torch.eye(len(chain), 16)
        model.lm_head.weight[chain[1:]] = torch.eye(len(chain) - 1, 16)
    assert extract(model, ["bad", "a joy"], generate=4)[0].responses.tolist() == ["good", "good"]
    with pytest.warns(CalibrationWarning, match="responses are empty"):
        extract(model, TEXTS, generate=4, prompt="{question} good")


def test_a_model_that_reads_its_padding_writes_one_response_at_a_time():
    model = tiny("rwkv")
    X, _ = extract(model, TEXTS, generate=3)
    assert X.responses.tolist() == [own_response(model, question, False, 3) for question in TEXTS]


@pytest.mark.parametrize("family", FAMILIES)
def test_other_models_write_in_batches(family):
    model = tiny(family)
    sizes = []
    model.get_output_embeddings().register_forward_hook(lambda _, args, logits: sizes.append(len(logits)))
    extract(model, TEXTS, generate=2)
    assert max(sizes) == len(TEXTS)


def test_generated_responses_are_written_labelled_and_read_back(tmp_path):
    model = tiny("llama")
    texts = extract(model, TEXTS, generate=4)[0].responses.tolist()
    table = pd.DataFrame({"question": TEXTS, "gold": [*texts[:3], "zebra", "zebra", "zebra"], "id": list("abcdef")})
    X, y = extract(model, table, tmp_path / "rows.h5", generate=4, reference_column="gold")
    assert (X.responses.tolist(), y.tolist()) == (texts, [1, 1, 1, 0, 0, 0])
    assert extract(model, table[["question"]], like=X)[0].responses.tolist() == texts

    path = tmp_path / "rows.responses.jsonl"
    judged = "".join(json.dumps(json.loads(line) | {"correct": "yes"}) + "\n" for line in path.open(encoding="utf-8"))
    path.write_text(judged)
    scored, labels = extract(model, path, like=X, response_column="response")
    assert (labels.tolist(), scored.row_ids.tolist()) == ([1] * 6, list("abcdef"))
    np.testing.assert_allclose(scored.to_numpy(), X.to_numpy(), atol=1e-5)

    extract(model, table, tmp_path / "rows.h5", generate=4, reference_column="gold")
    extract(model, table, tmp_path / "rows.h5", generate=2, reference_column="gold", force=True)
    assert path.read_text() == judged
    assert sorted(file.name for file in tmp_path.glob("*.jsonl")) == ["rows.responses.jsonl", "rows.responses2.jsonl"]


def test_a_resumed_run_keeps_each_text_with_its_row(tmp_path, monkeypatch):
    model = tiny("gpt2")
    questions = [f"{TEXTS[row % 4][:20]} {row}" for row in range(150)]
    options = {"generate": 3, "batch_size": 16}
    whole, _ = extract(model, questions, **options)
    append = CacheWriter.append
    appended = []

    def failing_append(writer, rows):
        appended.append(writer.done)
        if len(appended) == 3:
            raise KeyboardInterrupt
        append(writer, rows)

    monkeypatch.setattr(CacheWriter, "append", failing_append)
    with pytest.raises(KeyboardInterrupt):
        extract(model, questions, tmp_path / "rows.h5", **options)
    extract(model, questions, tmp_path / "rows.h5", **options)
    X, _ = load_cache(tmp_path / "rows.h5")
    assert appended == [0, 64, 128, 128]
    assert X.responses.tolist() == whole.responses.tolist()
    assert np.array_equal(X.to_numpy(), whole.to_numpy())


@pytest.mark.parametrize(
    ("response", "reference", "is_right"),
    [
        ("It is the Sun.", "sun", True),
        ("sun", "The Sun", True),
        ("sunlight", "sun", False),
        ("dioxide of carbon", "carbon dioxide", False),
        ("x rays", "X-rays", True),
        ("2.5", "5", False),
        ("-5", "5", False),
        ("B", "A", False),
        ("", "sun", False),
        ("C", "C++", False),
        ("是北京。", "北京", True),
        ("Bombay", '["Mumbai", "Bombay"]', True),
        ("Bombay", "['Mumbai', 'Bombay']", True),
        ("O'Neil", "['Neill'\n \"O'Neil\"]", True),
        ("Delhi", "['Mumbai' 'Bombay']", False),
        ("5", "5.0", True),
        ("It is $1,200.50.", "1200.5", True),
        ("100", "1", False),
        ("7", "007", False),
        (".5", "0.50", True),
        (".5", "5", False),
        ("So...5", "5", True),
        ("3/4", "3", False),
        ("12:30", "12", False),
        ("-$5", "5", False),
        ('```json\n{"b": 2.0, "a": "bo"}\n```', '{"a": "Bo", "b": 2}', True),
        ('{"a": "Bo Li"}', '{"a": "Bo"}', False),
        ("a: Bo", '{"a": "Bo"}', False),
        ("[1, 2, 3]", "[1, 2]", False),
        ("It is [1,2].", "[1, 2]", True),
    ],
)
def test_the_match_with_a_reference(response, reference, is_right):
    assert matches_reference(response, reference) == is_right


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"generate": 3, "response_column": "response"}, "contradict"),
        ({"generate": 3, "label_column": "correct"}, "not written yet"),
        ({"prompt": None}, "scored after their prompt"),
        ({"prompt": "{question} {response}"}, "give the answer away"),
        ({"task": "tokens"}, "response_column=? is for"),
        ({"answers": ["a", "b"]}, "answers=? is not for responses"),
        ({"mc_dropout": 2}, "mc_dropout=? is not for responses"),
        ({"reference_column": "response", "label_column": "correct"}, "no other labels"),
        ({"blocks": "lm.model.layers.0"}, "layers.2.mean"),
    ],
)
def test_options_that_do_not_fit_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        extract(tiny("llama"), **options)


def test_a_column_of_right_answers_is_not_taken_for_labels():
    table = TABLE.drop(columns="correct").assign(target=["yes", "no"] * 3)
    with pytest.raises(ValueError, match="no label column by a usual name"):
        extract(tiny("llama"), table)
    table = table.assign(target=["Good!", "no", "the joy", "not good", "dull", "a"])
    assert extract(tiny("llama"), table, reference_column="target")[1].tolist() == [1, 0, 1, 0, 1, 0]
    with pytest.raises(ValueError, match="reference_column"):
        extract(tiny("llama"), table, label_column="target")


@pytest.mark.gpu
def test_a_gpu_writes_and_scores_as_the_cpu_does():
    on_cpu, _ = extract(tiny("llama"), generate=4, device="cpu")
    on_gpu, _ = extract(tiny("llama"), generate=4, device="cuda")
    assert on_gpu.responses.tolist() == on_cpu.responses.tolist()
    np.testing.assert_allclose(on_gpu.to_numpy(), on_cpu.to_numpy(), rtol=1e-2, atol=1e-2)
