"""What it costs to serve and to score responses: time beside a bare `generate`, and memory beside the logits' size."""

import subprocess
import sys
import time

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.timing import side_by_side
from extract import extract_activations
from skprobe import ProbeScalingCalibrator, calibrated_pipeline
from tests.network.test_served_responses import check_export

pytestmark = pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 16
QUESTION = "Explain at length why the sky is blue."

# A model with a vocabulary of 2**17 tokens scores a batch. The script prints how far that raised the peak of memory.
# It reads that peak from /proc, because the one that `getrusage` gives starts at the parent process's.
SCORING = """
import re, sys, torch
from pathlib import Path
from skprobe.network.scorer import ResponseScorer
from tests.language_models import language_model

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) / 1024

scorer = ResponseScorer(language_model("gemma2", vocab_size=2**17), None)
ids = torch.randint(6, 2**17, (int(sys.argv[1]), 64))
before = peak()
with torch.no_grad():
    scorer(ids, torch.ones_like(ids), (torch.arange(64) >= 32).expand_as(ids))
print(peak() - before)
"""


@pytest.fixture(scope="module")
def served():
    """Return the model, its tokenizer, and its pipeline. The labels are made up, since only time is measured."""
    model = AutoModelForCausalLM.from_pretrained(MODEL).float()
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    pairs = [(f"{number} + 2", str(number + 2 + number % 2)) for number in range(40)]
    labels = [1 - number % 2 for number in range(40)]
    X, y = extract_activations(
        model, (pairs, labels), task="responses", prompt="{question}", chat=True, tokenizer=tokenizer, progress=False
    )
    calibrator = ProbeScalingCalibrator().fit(X, y)
    return model, tokenizer, calibrated_pipeline(model, calibrator, tokenizer=tokenizer, max_new_tokens=NEW_TOKENS)


@pytest.mark.parametrize("n_sentences", [0, 30], ids=["short prompt", "long prompt"])
def test_the_pipeline_beside_a_bare_generate(served, n_sentences, benchmark, report):
    model, tokenizer, answer = served
    question = "Light is scattered by the gases of the air. " * n_sentences + QUESTION
    messages = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True, return_tensors="pt")

    def generate():
        return model.generate(**prompt, max_new_tokens=NEW_TOKENS, do_sample=False)[0, prompt["input_ids"].shape[1] :]

    written = generate()
    assert len(written) == NEW_TOKENS
    assert answer(question)["text"] == tokenizer.decode(written).strip()
    jobs = {"generate": generate, "pipeline": lambda: answer(question)}
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    seconds = side_by_side(benchmark, jobs, rounds=5, warm_up=False, clock=clock)
    ratio = seconds["pipeline"] / seconds["generate"]
    report(f"{prompt['input_ids'].shape[1]} prompt tokens: {ratio:.2f} times generate's {seconds['generate']:.2f} s")
    assert ratio <= 1.25


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak of memory from /proc")
def test_memory_does_not_grow_with_the_batch(report):
    peaks = {}
    for n_rows in (16, 128):
        result = subprocess.run([sys.executable, "-c", SCORING, str(n_rows)], check=True, capture_output=True)
        peaks[n_rows] = float(result.stdout)
        whole = n_rows * 64 * 2**17 * 4 / 2**20
        report(f"{n_rows} rows: {peaks[n_rows]:,.0f} MB, where all their logits take {whole:,.0f}")
    assert peaks[128] < 1.2 * peaks[16]


@pytest.mark.parametrize("suffix", [".onnx", ".pt2"])
@pytest.mark.parametrize("family", ["llama", "gemma2", "t5", "bart"])
def test_other_families_export(family, suffix, tmp_path):
    check_export(family, {}, suffix, tmp_path)
