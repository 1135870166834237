"""Real checkpoints say the same through maskwise as through eager attention."""

import shutil
import subprocess

import pytest
import torch
import transformers
from scipy.io import wavfile
from scipy.signal import resample_poly

import maskwise.transformers  # noqa: F401
from hub import skip_without
from tiny_models import kernel_calls


def load(auto_class, name):
    skip_without(name)
    return auto_class.from_pretrained(name, attn_implementation="maskwise")


def generate_both_ways(model, inputs, **options):
    with kernel_calls() as kernel:
        ours = model.generate(**inputs, do_sample=False, **options)
        calls = kernel.call_count
        model.set_attn_implementation("eager")
        theirs = model.generate(**inputs, do_sample=False, **options)
    assert kernel.call_count == calls > 0
    assert torch.equal(ours, theirs)
    return ours


def test_distilgpt2_generates_the_same_tokens():
    name = "distilbert/distilgpt2"
    model = load(transformers.AutoModelForCausalLM, name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    prompts = ["The river", "When the train finally reached the coast, the passengers"]
    inputs = tokenizer(prompts, return_tensors="pt", padding=True)
    tokens = generate_both_ways(model, inputs, max_new_tokens=16)
    assert tokens.shape[1] == inputs.input_ids.shape[1] + 16


def test_t5_translates_the_same():
    name = "google-t5/t5-small"
    model = load(transformers.AutoModelForSeq2SeqLM, name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = ["The house is small.", "We will meet at the station tomorrow morning."]
    prompts = [f"translate English to German: {text}" for text in texts]
    inputs = tokenizer(prompts, return_tensors="pt", padding=True)
    tokens = generate_both_ways(model, inputs, max_new_tokens=20, num_beams=2)
    assert tokenizer.decode(tokens[0], skip_special_tokens=True) == "Das Haus ist klein."


@pytest.mark.skipif(shutil.which("espeak-ng") is None, reason="needs espeak-ng to make speech")
def test_whisper_transcribes_the_same(tmp_path):
    name = "openai/whisper-tiny"
    model = load(transformers.AutoModelForSpeechSeq2Seq, name)
    processor = transformers.AutoProcessor.from_pretrained(name)
    path = tmp_path / "speech.wav"
    sentence = "Hello, this is a test. One, two, three, four, five."
    subprocess.run(["espeak-ng", "-v", "en-us", "-s", "140", "-w", path, sentence], check=True)
    rate, samples = wavfile.read(path)
    speech = resample_poly(samples / 2**15, 16000, rate)
    inputs = processor(speech, sampling_rate=16000, return_tensors="pt")
    tokens = generate_both_ways(model, inputs, language="en", max_new_tokens=24)
    assert "One, two, three, four, five" in processor.decode(tokens[0], skip_special_tokens=True)
