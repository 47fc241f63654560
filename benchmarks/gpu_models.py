"""Check and time a GPU on five model architectures, beside PyTorch on an NVIDIA GPU.

    python -m benchmarks.gpu_models --device cuda://0
    python -m benchmarks.gpu_models resnet50 --device cuda://0 --device opencl://0

The weights are random, so nothing is downloaded. It needs torch, transformers and onnxscript.
Answers are checked against ONNX Runtime's on the CPU. Both sides compute in float32, without TF32,
and a latency runs from inputs on the host to outputs on the host.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import iree_py
from benchmarks import make_models
from benchmarks.contestant import CHECKOUT, Forfeit
from benchmarks.make_models import BATCH, BATCH_AND_SEQUENCE, Tensors
from benchmarks.race import check_answer

_MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
ARCHITECTURES: dict[str, tuple[str, dict[str, Any]]] = {
    "minilm": ("BertModel", _MINILM),
    "distilbert": ("DistilBertForSequenceClassification", {}),
    "resnet50": ("ResNetForImageClassification", {"num_labels": 1000}),
    "vit": ("ViTForImageClassification", {"num_labels": 1000}),
    "gpt2": ("GPT2LMHeadModel", {}),
}


def random_model(name: str) -> Any:
    import torch
    import transformers

    kind, settings = ARCHITECTURES[name]
    torch.manual_seed(0)
    model_class = getattr(transformers, kind)
    return model_class(model_class.config_class(**settings)).eval()


def export(name: str, path: Path) -> list[Tensors]:
    """Case 0 is one small request. Case 1 is a batch, or for gpt2 a prompt."""
    model = random_model(name)
    ids = np.random.default_rng(0).integers(0, 30_000, (32, 128))
    if name == "gpt2":
        return make_models.export_decoder(path, model, ids[:1])
    if name in ("resnet50", "vit"):
        cases = [make_models.images(batch, seed=batch) for batch in (1, 16)]
        return make_models.export(path, model, cases, {"pixel_values": BATCH})
    cases = [{"input_ids": x, "attention_mask": np.ones_like(x)} for x in (ids[:1], ids)]
    return make_models.export(path, model, cases, dict.fromkeys(cases[0], BATCH_AND_SEQUENCE))


def prepare(folder: Path, targets: list[str]) -> None:
    if not folder.exists():
        make_models.build(folder, partial(export, folder.name))
    iree_py.compile(folder / "model.onnx", targets=targets).save(folder / "model.irpy")


def median_seconds(run: Callable[[], object]) -> float:
    for _ in range(3):
        run()
    latencies: list[float] = []
    end = time.perf_counter() + 0.3
    while (start := time.perf_counter()) < end or len(latencies) < 5:
        run()
        latencies.append(time.perf_counter() - start)
    return statistics.median(latencies)


def time_pytorch(name: str, cases: list[Tensors]) -> list[float]:
    import torch

    if not torch.cuda.is_available():
        return [np.nan] * len(cases)
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    model = random_model(name).cuda()
    forward = make_models.call_with_cache if name == "gpt2" else make_models.call_by_name

    def run(case: Tensors) -> list[Any]:
        outputs = forward(model, {key: torch.from_numpy(x).cuda() for key, x in case.items()})
        return [y.cpu() for y in outputs.values()]

    with torch.inference_mode():
        return [median_seconds(partial(run, case)) for case in cases]


def measure(folder: Path, uris: list[str]) -> bool:
    """Print a row for each device and case. False if one failed."""
    paths = sorted(folder.glob("case_*.npz"))
    cases = [dict(np.load(path)) for path in paths]
    peer, all_right = time_pytorch(folder.name, cases), True
    for uri in uris:
        try:
            module = iree_py.load(folder / "model.irpy")
            with iree_py.Session(module, devices=[uri], config=False) as session:
                for path, case, theirs in zip(paths, cases, peer, strict=True):
                    ours = median_seconds(partial(session.run, case))
                    check_answer(list(session.run(case).values()), path, quantised=False)
                    shape = "x".join(map(str, next(iter(case.values())).shape))
                    figures = f"{1e3 * ours:.2f} | {1e3 * theirs:.2f} | {ours / theirs:.2f}"
                    print(f"| {folder.name} | {shape} | {uri} | {figures} |", flush=True)
        except (Forfeit, iree_py.Error) as failure:
            print(f"{folder.name} failed on {uri}: {failure}", flush=True)
            all_right = False
    return all_right


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(ARCHITECTURES))
    parser.add_argument("--device", action="append", required=True, metavar="URI")
    parser.add_argument("--models-dir", type=Path, default=CHECKOUT / ".cache" / "random-models")
    options = parser.parse_args()
    if unknown := set(options.models) - set(ARCHITECTURES):
        parser.error(f"no model named {', '.join(unknown)}")
    folders = [options.models_dir / name for name in options.models or ARCHITECTURES]
    targets = sorted({uri.partition(":")[0].lower() for uri in options.device})
    processes = max(1, len(os.sched_getaffinity(0)) // 3)
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(partial(prepare, targets=targets), folders))
    print(
        "| model | input | device | iree-py, ms | PyTorch, ms | ratio |", "|---" * 6 + "|", sep="\n"
    )
    results = [measure(folder, options.device) for folder in folders]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
