"""Time models that come from PyTorch: against our own ONNX route, PyTorch eager and Inductor.

Usage: python -m benchmarks.pytorch [MODEL...] [--threads 2] [--keep DIR] [--no-inductor]

bert, resnet50 and gpt2 go through torch.export with a dynamic batch, and encoder-layer through
torch.compile. Every answer is checked against PyTorch eager. The engines share one process and
take turns, with a pause in which the last one's threads stop spinning.
"""

from __future__ import annotations

import os

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import iree_py
from iree_py.torch_backend import backend

TOLERANCE = 1e-3  # of the largest magnitude
BATCHES = (1, 4)
TOKENS = 64
PAUSE = 0.25  # seconds; OpenMP's threads spin for 0.2
OURS, BY_ONNX = "iree-py", "iree-py by ONNX"

Inputs = tuple[torch.Tensor, ...]


class FirstOutput(torch.nn.Module):
    def __init__(self, kind: str, repo: str, names: tuple[str, ...], **config: Any) -> None:
        import transformers

        super().__init__()
        self.model = getattr(transformers, kind).from_pretrained(
            repo, dtype=torch.float32, **config
        )
        self.names = names

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def tokens(batch: int) -> Inputs:
    lengths = TOKENS - 7 * torch.arange(batch)
    return torch.randint(1000, 20000, (batch, TOKENS)), (
        torch.arange(TOKENS) < lengths[:, None]
    ).long()


TEXT = ("input_ids", "attention_mask")
MODELS: dict[str, tuple[Callable[[], torch.nn.Module], Callable[[int], Inputs]]] = {
    "bert": (lambda: FirstOutput("AutoModel", "google-bert/bert-base-uncased", TEXT), tokens),
    "resnet50": (
        lambda: FirstOutput(
            "AutoModelForImageClassification", "microsoft/resnet-50", ("pixel_values",)
        ),
        lambda batch: (torch.randn(batch, 3, 224, 224),),
    ),
    "gpt2": (
        lambda: FirstOutput("AutoModelForCausalLM", "openai-community/gpt2", TEXT, use_cache=False),
        tokens,
    ),
    "encoder-layer": (
        lambda: torch.nn.TransformerEncoderLayer(512, 8, batch_first=True),
        lambda batch: (torch.randn(batch, 128, 512),),
    ),
}


def compiled(model: torch.nn.Module, example: Inputs, by_onnx: bool, path: Path) -> iree_py.Module:
    if not path.exists():
        batch = torch.export.Dim("batch", max=1024)
        shapes = torch.export.ShapesCollection()
        for tensor in example:
            shapes[tensor] = {0: batch}
        program = torch.export.export(model, example, dynamic_shapes=shapes)
        with tempfile.TemporaryDirectory() as folder:
            if by_onnx:
                torch.onnx.export(program, f=f"{folder}/model.onnx", dynamo=True, verbose=False)
            iree_py.compile(f"{folder}/model.onnx" if by_onnx else program).save(path)
    return iree_py.load(path)


def engines_for(name: str, folder: Path, options: argparse.Namespace) -> dict[str, Any]:
    make_model, make_inputs = MODELS[name]
    torch.manual_seed(0)
    model, devices = make_model().eval(), [f"cpu://?threads={options.threads}"]

    def by_session(by_onnx: bool) -> Callable[..., torch.Tensor]:
        path = folder / f"{name}{'-onnx' * by_onnx}.irpy"
        session = iree_py.Session(compiled(model, make_inputs(2), by_onnx, path), devices=devices)
        return lambda *inputs: torch.from_numpy(next(iter(session.run(inputs).values())))

    if name == "encoder-layer":
        ours = torch.compile(model, backend=backend, options={"devices": devices})
    else:
        ours = by_session(by_onnx=False)
    engines = {OURS: ours, BY_ONNX: by_session(by_onnx=True), "eager": model}
    return engines if options.no_inductor else {**engines, "Inductor": torch.compile(model)}


def race(engines: dict[str, Any], inputs: Inputs, rounds: int) -> dict[str, float]:
    """Each engine's median latency in seconds."""
    want = engines["eager"](*inputs)
    for name, run in engines.items():
        error = float((run(*inputs) - want).abs().max() / want.abs().max())
        if not error <= TOLERANCE:
            raise SystemExit(f"{name} is wrong by {error:.3g} of the largest magnitude")
    latencies: dict[str, list[float]] = {name: [] for name in engines}
    turns = list(engines.items())
    for _ in range(rounds):
        turns = turns[1:] + turns[:1]  # so that none always goes first
        for name, run in turns:
            run(*inputs)  # wakes the threads and fills the caches
            end = time.perf_counter() + 0.3
            while (start := time.perf_counter()) < end:
                run(*inputs)
                latencies[name].append(time.perf_counter() - start)
            time.sleep(PAUSE)
    return {name: statistics.median(times) for name, times in latencies.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description="Time models that come from PyTorch.")
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"any of: {', '.join(MODELS)}")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="reuse compiled modules from here")
    parser.add_argument("--no-inductor", action="store_true", help="it needs a C++ compiler")
    options = parser.parse_args()
    if unknown := [name for name in options.models if name not in MODELS]:
        parser.error(f"no model named {', '.join(unknown)}; the models are {', '.join(MODELS)}")
    torch.set_num_threads(options.threads)
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        folder = options.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for name in options.models or MODELS:
            engines = engines_for(name, folder, options)
            for batch in BATCHES:
                times = race(engines, MODELS[name][1](batch), options.rounds)
                ours = times.pop(OURS)
                ratios = ", ".join(f"{ours / t:.2f} of {peer}" for peer, t in times.items())
                print(f"{name}, batch {batch}: {ours * 1e3:.1f} ms; {ratios}", flush=True)


if __name__ == "__main__":
    main()
