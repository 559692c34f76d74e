"""Do pretrained speech, detection, translation and language models go through record, extract and circuits?

    python -m experiments.families --photo FILE --speech FILE

``--speech`` is a mono 16-bit WAV file at 16 kHz. Each model explains one of its own outputs against the rest. The
recording's path must equal the extracted one, and the path's logit the one that the model gives without effpath.
"""

import argparse
import wave
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor, nn

import effpath


class Case(NamedTuple):
    model: nn.Module
    x: dict[str, Tensor]
    position: int
    """The token, frame or query that is explained."""
    name_of: Callable[[int], str]
    tokens: list[str] | None = None


def speech(file: str) -> np.ndarray:
    with wave.open(file) as sound:
        if (sound.getnchannels(), sound.getsampwidth(), sound.getframerate()) != (1, 2, 16000):
            raise ValueError(f"{file} must be mono, 16-bit and at 16 kHz.")
        return np.frombuffer(sound.readframes(sound.getnframes()), np.int16) / np.float32(32768)


def whisper(name: str, options: argparse.Namespace) -> Case:
    """The first word of the transcript."""
    processor = transformers.AutoProcessor.from_pretrained(name)
    x = dict(processor(speech(options.speech), sampling_rate=16000, return_tensors="pt"))
    prompt = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    x["decoder_input_ids"] = torch.tensor([processor.tokenizer.convert_tokens_to_ids(prompt)])
    return Case(
        transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name), x, -1, processor.tokenizer.decode
    )


def wav2vec2(name: str, options: argparse.Namespace) -> Case:
    """The first frame that is a letter."""
    processor, model = (
        transformers.AutoProcessor.from_pretrained(name),
        transformers.AutoModelForCTC.from_pretrained(name),
    )
    x = dict(processor(speech(options.speech), sampling_rate=16000, return_tensors="pt"))
    frame = int((model(**x).logits[0].argmax(1) > 4).nonzero()[0])
    return Case(model, x, frame, processor.tokenizer.convert_ids_to_tokens)


def detr(name: str, options: argparse.Namespace) -> Case:
    """The most confident detection."""
    model = transformers.AutoModelForObjectDetection.from_pretrained(name)
    processor = transformers.AutoImageProcessor.from_pretrained(
        name, size={"shortest_edge": 320, "longest_edge": 480}
    )
    x = dict(processor(Image.open(options.photo).convert("RGB"), return_tensors="pt"))
    query = int(model(**x).logits[0].softmax(1)[:, :-1].amax(1).argmax())
    return Case(model, x, query, model.config.id2label.get)


def t5(name: str, options: argparse.Namespace) -> Case:
    """The second word of a translation."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    x = dict(tokenizer("translate English to German: The house is small.", return_tensors="pt"))
    x["decoder_input_ids"] = torch.tensor([[0, tokenizer.convert_tokens_to_ids("▁Das")]])
    tokens = tokenizer.convert_ids_to_tokens(x["input_ids"][0])
    return Case(transformers.AutoModelForSeq2SeqLM.from_pretrained(name), x, -1, tokenizer.decode, tokens)


def language_model(name: str, options: argparse.Namespace) -> Case:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    x = dict(tokenizer("The capital of France is", return_tensors="pt"))
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return Case(model, x, -1, tokenizer.decode, tokenizer.convert_ids_to_tokens(x["input_ids"][0]))


MODELS = {
    "openai/whisper-tiny": whisper,
    "facebook/wav2vec2-base-960h": wav2vec2,
    "facebook/detr-resnet-50": detr,
    "google-t5/t5-small": t5,
    "HuggingFaceTB/SmolLM2-135M-Instruct": language_model,
}


def run_through(case: Case) -> list[Any]:
    def scores(output: Any) -> Tensor:
        return output.logits[:, case.position]

    model, x = case.model.eval(), case.x
    (path,) = effpath.extract(model, x, scores=scores, against="rest")
    with torch.no_grad():
        np.testing.assert_allclose(path.logit, scores(model(**x)).max(), rtol=1e-4)
        with effpath.record(model, paths=True, scores=scores, against="rest") as run:
            model(**x)
    (circuit,) = effpath.circuits(model, x, scores=scores)
    heat = path.input_map()
    peak = np.unravel_index(heat.argmax(), heat.shape)
    return [
        f"`{case.name_of(path.target).strip()}`",
        len(effpath.unsupported_ops(model, x, scores=scores)),
        f"{path.size():,}",
        f"{heat.sum():.2f}",
        f"`{case.tokens[peak[0]]}`"
        if case.tokens
        else f"{', '.join(map(str, peak))} of {' × '.join(map(str, heat.shape))}",
        f"{len(run.names):,}",
        "yes" if run.paths[0] == path else "no",
        np.count_nonzero(np.nan_to_num(circuit.heads())),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--photo", required=True)
    parser.add_argument("--speech", required=True)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    options = parser.parse_args()
    print(
        "| Model | Explains | Ops without a rule | Synapses | Map's total | Map's peak | Calls | Same path | Heads |"
    )
    for name in options.models:
        print(f"| {name} | {' | '.join(map(str, run_through(MODELS[name](name, options))))} |", flush=True)


if __name__ == "__main__":
    main()
