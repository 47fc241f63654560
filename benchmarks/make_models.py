"""Build the test models, each with two sets of inputs and ONNX Runtime's answers to them.

Usage: python -m benchmarks.make_models OUT_DIR [NAME...]

With no NAME it builds them all. A model that is already in OUT_DIR is skipped. Each gets:

    OUT_DIR/NAME/model.onnx            exports keep their weights beside it, in model.onnx.data
    OUT_DIR/NAME/case_{0,1}.npz        inputs by name, at two different shapes
    OUT_DIR/NAME/expected_{0,1}.npz    outputs by name, in the graph's order

mlp, minilm and minilm-int8 are single files, and need only:

    pip install numpy onnx onnxruntime tokenizers huggingface_hub

resnet50, distilbert, vit, gpt2 and smollm2 are exported from PyTorch, and also need:

    pip install torch==2.13.0 transformers onnxscript

Pretrained weights come from the Hugging Face Hub.
"""

from __future__ import annotations

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import argparse
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper
from tokenizers import Tokenizer

Tensors = dict[str, np.ndarray]
Builder = Callable[[Path], list[Tensors]]  # writes the model to the path, and returns its cases
Dims = Mapping[str, Mapping[int, str]]  # input name -> axis -> name of the dynamic dim
Forward = Callable[[Any, dict[str, Any]], Mapping[str, Any]]  # (model, inputs) -> outputs

BATCH = {0: "batch"}
BATCH_AND_SEQUENCE = {0: "batch", 1: "sequence"}

SENTENCES = [
    "The ferry left at dawn, and by the time the fog had lifted from the harbour we could no "
    "longer see the lighthouse, the fish market or the long row of painted houses that climbs "
    "the hill behind the old customs office.",
    "Nobody on board had slept well.",
    "A retired teacher from the north shared her flask of coffee and told us, quite cheerfully, "
    "that she had made this crossing 214 times.",
    "The soup was dreadful, but the bread was warm and the cook was kind.",
    "Would the weather hold until evening?",
    "Around noon the engine coughed twice, stopped for a worrying minute, and then carried on as "
    "if nothing had happened.",
    "Two children counted seabirds from the upper deck and argued about the total.",
    "When the island finally rose out of the water, green and much steeper than any map had "
    "suggested, even the crew came out to look.",
]
PASSAGE = " ".join(SENTENCES)  # more than 128 tokens


def encode(tokenizer: Tokenizer, texts: Sequence[Any], length: int) -> Tensors:
    """Tokenize `texts` (strings or pairs of strings), each cut or padded to `length`."""
    tokenizer.enable_truncation(length)
    tokenizer.enable_padding(length=length)
    rows = tokenizer.encode_batch(list(texts))
    return {
        "input_ids": np.array([row.ids for row in rows], np.int64),
        "attention_mask": np.array([row.attention_mask for row in rows], np.int64),
        "token_type_ids": np.array([row.type_ids for row in rows], np.int64),
    }


def ids_and_mask(tokenizer: Tokenizer, texts: Sequence[str], length: int) -> Tensors:
    encoded = encode(tokenizer, texts, length)
    return {name: encoded[name] for name in ("input_ids", "attention_mask")}


def images(batch: int, seed: int) -> Tensors:
    """Normalised 224x224 images. Coarse patches survive pooling, where noise would average out."""
    rng = np.random.default_rng(seed)
    patches = rng.standard_normal((batch, 3, 4, 4), np.float32).repeat(56, 2).repeat(56, 3)
    return {"pixel_values": 0.8 * patches + 0.3 * rng.standard_normal(patches.shape, np.float32)}


def mlp(path: Path) -> list[Tensors]:
    rng = np.random.default_rng(0)
    nodes, weights, x = [], [], "input"
    for i, (fan_in, fan_out) in enumerate(pairwise([784, 256, 128, 10])):
        weight = rng.standard_normal((fan_in, fan_out), np.float32) * (2 / fan_in) ** 0.5
        bias = rng.standard_normal(fan_out, np.float32) * 0.1
        weights.append(numpy_helper.from_array(weight, f"weight{i}"))
        weights.append(numpy_helper.from_array(bias, f"bias{i}"))
        activation, y = ("Relu", f"hidden{i}") if i < 2 else ("Softmax", "probabilities")
        nodes.append(helper.make_node("Gemm", [x, f"weight{i}", f"bias{i}"], [f"dense{i}"]))
        nodes.append(helper.make_node(activation, [f"dense{i}"], [y]))
        x = y
    inputs = [helper.make_tensor_value_info("input", TensorProto.FLOAT, ["batch", 784])]
    outputs = [helper.make_tensor_value_info(x, TensorProto.FLOAT, ["batch", 10])]
    graph = helper.make_graph(nodes, "mlp", inputs, outputs, weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, path)
    return [{"input": rng.standard_normal((batch, 784), np.float32)} for batch in (1, 64)]


def minilm(path: Path, file: str) -> list[Tensors]:
    repo = "Xenova/all-MiniLM-L6-v2"
    shutil.copyfile(hf_hub_download(repo, file), path)
    tokenizer = Tokenizer.from_file(hf_hub_download(repo, "tokenizer.json"))
    return [encode(tokenizer, [PASSAGE], 128), encode(tokenizer, SENTENCES, 37)]


def pretrained(kind: str, repo: str, **options: Any) -> Any:
    """Load `repo` in float32 as the transformers class named `kind`."""
    import torch
    import transformers

    return getattr(transformers, kind).from_pretrained(repo, dtype=torch.float32, **options).eval()


def pretrained_tokenizer(repo: str) -> Tokenizer:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(repo).backend_tokenizer


def call_by_name(model: Any, inputs: dict[str, Any]) -> Mapping[str, Any]:
    return model(**inputs)


def run_torch(model: Any, inputs: Tensors, forward: Forward = call_by_name) -> Tensors:
    import torch

    with torch.no_grad():
        outputs = forward(model, {name: torch.from_numpy(x) for name, x in inputs.items()})
    return {name: y.contiguous().numpy() for name, y in outputs.items()}


def run_onnx(path: Path, cases: Sequence[Tensors]) -> list[Tensors]:
    session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return [dict(zip(names, session.run(names, case), strict=True)) for case in cases]


def check_export(path: Path, model: Any, cases: Sequence[Tensors], forward: Forward) -> None:
    """Compare with PyTorch: an export can freeze a shape or a branch without saying so."""
    for case, outputs in zip(cases, run_onnx(path, cases), strict=True):
        for name, want in run_torch(model, case, forward).items():
            tolerance = 1e-3 * np.abs(want).max()
            np.testing.assert_allclose(outputs[name], want, 0, tolerance, err_msg=name, strict=True)


def export(
    path: Path,
    model: Any,
    cases: list[Tensors],
    dims: Dims,
    *,
    forward: Forward = call_by_name,
    example: Tensors | None = None,
    **options: Any,
) -> list[Tensors]:
    """Export `model`, check it on `cases`, and return them.

    Tracing freezes a dim of size 0 or 1, so `example` (by default the last case) must have no
    such dynamic dim. `options` go to torch.onnx.export.
    """
    import torch

    example = example or cases[-1]
    names = list(example)

    class Flat(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, inputs: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
            return tuple(forward(self.model, dict(zip(names, inputs, strict=True))).values())

    options = options or {"dynamo": True, "dynamic_shapes": ([dims[name] for name in names],)}
    torch.onnx.export(
        Flat().eval(),
        ([torch.from_numpy(x) for x in example.values()],),
        path,
        input_names=names,
        output_names=list(run_torch(model, example, forward)),
        verbose=False,
        **options,
    )
    check_export(path, model, cases, forward)
    return cases


def image_classifier(path: Path, repo: str, batch: int) -> list[Tensors]:
    model = pretrained("AutoModelForImageClassification", repo)
    return export(path, model, [images(1, seed=0), images(batch, seed=1)], {"pixel_values": BATCH})


def distilbert(path: Path) -> list[Tensors]:
    repo = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model = pretrained("AutoModelForSequenceClassification", repo)
    tokenizer = pretrained_tokenizer(repo)
    cases = [ids_and_mask(tokenizer, [PASSAGE], 128), ids_and_mask(tokenizer, SENTENCES[:4], 45)]
    return export(path, model, cases, dict.fromkeys(cases[0], BATCH_AND_SEQUENCE))


def call_with_cache(model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """Run a decoder with its key/value cache as plain tensors, in and out."""
    from transformers import DynamicCache

    cache = DynamicCache()
    for i in range(model.config.num_hidden_layers):
        cache.update(inputs[f"past_key_values.{i}.key"], inputs[f"past_key_values.{i}.value"], i)
    tokens = {name: inputs[name] for name in ("input_ids", "attention_mask", "position_ids")}
    outputs = {"logits": model(**tokens, past_key_values=cache, use_cache=True).logits}
    for i, layer in enumerate(cache.layers):
        outputs |= {f"present.{i}.key": layer.keys, f"present.{i}.value": layer.values}
    return outputs


def decoder_inputs(model: Any, ids: np.ndarray, past: int) -> Tensors:
    """The inputs for ids[:, past:], with the cache that the model computes from ids[:, :past]."""
    config, (batch, length) = model.config, ids.shape
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    empty = np.zeros((batch, heads, 0, config.hidden_size // config.num_attention_heads), "f4")
    slots = [f"{i}.{kind}" for i in range(config.num_hidden_layers) for kind in ("key", "value")]
    cache = dict.fromkeys(slots, empty)
    if past:
        outputs = run_torch(model, decoder_inputs(model, ids[:, :past], 0), call_with_cache)
        cache = {slot: outputs[f"present.{slot}"] for slot in slots}
    return {
        "input_ids": ids[:, past:].copy(),
        "attention_mask": np.ones((batch, length), np.int64),
        "position_ids": np.tile(np.arange(past, length, dtype=np.int64), (batch, 1)),
    } | {f"past_key_values.{slot}": value for slot, value in cache.items()}


def decoder(path: Path, repo: str) -> list[Tensors]:
    model = pretrained("AutoModelForCausalLM", repo)
    ids = encode(pretrained_tokenizer(repo), [PASSAGE], 128)["input_ids"]
    return export_decoder(path, model, ids)


def export_decoder(path: Path, model: Any, ids: np.ndarray) -> list[Tensors]:
    """Of 128 `ids`, case 0 decodes one after 127 others; case 1 fills an empty cache with 64."""
    cases = [decoder_inputs(model, ids, past=127), decoder_inputs(model, ids[:, :64], past=0)]
    example = decoder_inputs(model, ids[:, :24].reshape(2, 12), past=7)
    dims = {name: {0: "batch", 2: "past"} for name in example} | {
        "input_ids": BATCH_AND_SEQUENCE,
        "attention_mask": {0: "batch", 1: "total"},
        "position_ids": BATCH_AND_SEQUENCE,
    }
    return export(path, model, cases, dims, forward=call_with_cache, example=example)


MODELS: dict[str, Builder] = {
    "mlp": mlp,
    "minilm": partial(minilm, file="onnx/model.onnx"),
    "minilm-int8": partial(minilm, file="onnx/model_quantized.onnx"),
    "resnet50": partial(image_classifier, repo="microsoft/resnet-50", batch=4),
    "distilbert": distilbert,
    "vit": partial(image_classifier, repo="google/vit-base-patch16-224", batch=2),
    "gpt2": partial(decoder, repo="openai-community/gpt2"),
    "smollm2": partial(decoder, repo="HuggingFaceTB/SmolLM2-135M-Instruct"),
}


def build(folder: Path, builder: Builder) -> None:
    """Fill a draft folder and rename it, so that an interrupted build leaves no model."""
    draft = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    cases = builder(draft / "model.onnx")
    for index, expected in enumerate(run_onnx(draft / "model.onnx", cases)):
        np.savez(draft / f"case_{index}.npz", **cases[index])
        np.savez(draft / f"expected_{index}.npz", **expected)
    draft.rename(folder)


def main(models: Mapping[str, Builder]) -> None:
    known = ", ".join(models)
    parser = argparse.ArgumentParser(description="Build test models and their expected outputs.")
    parser.add_argument("out_dir", metavar="OUT_DIR", type=Path)
    parser.add_argument("names", metavar="NAME", nargs="*", default=[], help=f"any of: {known}")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in models]:
        parser.error(f"no model named {', '.join(unknown)}; the models are {known}")
    for name in args.names or models:
        if not (args.out_dir / name / "model.onnx").exists():
            start = time.perf_counter()
            build(args.out_dir / name, models[name])
            print(f"{name}: built in {time.perf_counter() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main(MODELS)
