"""Makes the GGUF files that the benchmarks of language models use. llama.cpp reads them too.

    python bench/gguf_models.py [MODEL...] [--formats Q4_0,Q8_0] [--folder DIR] [--llama BIN]

SmolLM2 is the published model with its vocabulary and chat template, quantised by llama.cpp's
llama-quantize, and so left out by default where that is missing. The others have the shapes of
published models, and random blocks.
"""

from __future__ import annotations

import argparse
import json
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Format

from common import ROOT, output_of


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    heads: int
    kv_heads: int
    inner: int
    vocabulary: int
    context: int = 4096
    rope_base: float = 10000.0


PUBLISHED = {
    "smollm2-135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smollm2-360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
}
RANDOM = {
    "random-1.1b": Shape(22, 2048, 32, 4, 5632, 32000),
    "random-8b": Shape(32, 4096, 32, 8, 14336, 128256),
    "random-70b": Shape(80, 8192, 64, 8, 28672, 128256),
}
FOLDER = ROOT / ".cache" / "models"
FORMATS = ["Q4_0", "Q4_K_M", "Q8_0"]
LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


def download(repository: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, name))


def add_tokenizer(writer: gguf.GGUFWriter, repository: str, size: int) -> None:
    """SmolLM2's, cut or padded to `size` tokens."""
    tokenizer = json.loads(download(repository, "tokenizer.json").read_text())
    settings = json.loads(download(repository, "tokenizer_config.json").read_text())
    ids = {text: id_ for text, id_ in tokenizer["model"]["vocab"].items() if id_ < size}
    special = {token["id"] for token in tokenizer["added_tokens"] if token["special"]}
    kinds = [
        gguf.TokenType.CONTROL if i in special else gguf.TokenType.NORMAL for i in range(len(ids))
    ]
    padding = [f"[PAD{i}]" for i in range(len(ids), size)]
    merges = [m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(ids, key=ids.__getitem__) + padding)
    writer.add_token_types(kinds + [gguf.TokenType.UNUSED] * len(padding))
    writer.add_token_merges([merge for merge in merges if merge.replace(" ", "") in ids])
    writer.add_bos_token_id(ids[settings["bos_token"]])
    writer.add_eos_token_id(ids[settings["eos_token"]])
    writer.add_unk_token_id(ids[settings["unk_token"]])
    writer.add_pad_token_id(ids[settings["pad_token"]])
    writer.add_add_bos_token(False)
    writer.add_chat_template(settings["chat_template"])


def start_file(path: Path, name: str, shape: Shape) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name(name)
    writer.add_block_count(shape.layers)
    writer.add_context_length(shape.context)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.inner)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(shape.rope_base)
    writer.add_rope_dimension_count(shape.width // shape.heads)
    writer.add_vocab_size(shape.vocabulary)
    add_tokenizer(writer, PUBLISHED.get(name, PUBLISHED["smollm2-135m"]), shape.vocabulary)
    return writer


def write_published(path: Path, name: str) -> None:
    """In bf16, as it is published."""
    import ml_dtypes
    import safetensors.numpy

    config = json.loads(download(PUBLISHED[name], "config.json").read_text())
    keys = "num_hidden_layers hidden_size num_attention_heads num_key_value_heads "
    keys += "intermediate_size vocab_size max_position_embeddings rope_theta"
    shape = Shape(*(config[key] for key in keys.split()))
    weights = safetensors.numpy.load_file(download(PUBLISHED[name], "model.safetensors"))
    names = {"token_embd": "embed_tokens", "output_norm": "norm"}
    for layer in range(shape.layers):
        names |= {f"blk.{layer}.{a}": f"layers.{layer}.{b}" for a, b in LAYER_NAMES.items()}
    writer = start_file(path, name, shape)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    for ours, theirs in names.items():
        x = weights[f"model.{theirs}.weight"]
        if ours.endswith(("attn_q", "attn_k")):  # Rows that rotate together become neighbours.
            halves = x.reshape(-1, 2, shape.width // shape.heads // 2, shape.width)
            x = halves.swapaxes(1, 2).reshape(x.shape)
        if x.ndim == 1:
            writer.add_tensor(f"{ours}.weight", x.astype(np.float32))
        else:
            stored = x.astype(ml_dtypes.bfloat16).view(np.uint8)
            writer.add_tensor(f"{ours}.weight", stored, raw_dtype=Format.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def random_tensors(shape: Shape, mixture: str) -> Iterator[tuple[str, Sequence[int], Format]]:
    """Names, shapes and formats, in the mixture that llama-quantize would choose."""
    usual = Format[mixture.removesuffix("_M")]
    width, shared = shape.width, shape.width // shape.heads * shape.kv_heads
    yield "token_embd", (shape.vocabulary, width), usual
    for layer in range(shape.layers):
        start = shape.layers // 8
        is_finer = not start <= layer < 7 * shape.layers // 8 or (layer - start) % 3 == 2
        finer = Format.Q6_K if mixture == "Q4_K_M" and is_finer else usual
        yield f"blk.{layer}.attn_norm", (width,), Format.F32
        yield f"blk.{layer}.attn_q", (width, width), usual
        yield f"blk.{layer}.attn_k", (shared, width), usual
        yield f"blk.{layer}.attn_v", (shared, width), finer
        yield f"blk.{layer}.attn_output", (width, width), usual
        yield f"blk.{layer}.ffn_norm", (width,), Format.F32
        yield f"blk.{layer}.ffn_gate", (shape.inner, width), usual
        yield f"blk.{layer}.ffn_up", (shape.inner, width), usual
        yield f"blk.{layer}.ffn_down", (width, shape.inner), finer
    yield "output_norm", (width,), Format.F32
    yield "output", (shape.vocabulary, width), usual if usual == Format.Q8_0 else Format.Q6_K


def random_blocks(rng: np.random.Generator, count: int, format_: Format, spread: float) -> Any:
    """Their elements have a mean of about 0, and about that standard deviation."""
    size = gguf.GGML_QUANT_SIZES[format_][1]
    words = rng.bit_generator.random_raw(-(-count * size // 8))
    blocks = words.view(np.uint8)[: count * size].reshape(count, size)
    if format_ == Format.Q8_0:  # No quantiser writes -128, and some kernels rely on that.
        np.maximum(blocks.view(np.int8), -127, out=blocks.view(np.int8))
    halves, place = blocks.view(np.float16), -1 if format_ == Format.Q6_K else 0

    def set_scales(rows: Any, scale: float) -> None:
        signs = np.array([1, 1 if format_ == Format.Q4_K else -1], np.float16)
        rows[:, place] = (signs * scale)[rng.integers(0, 2, len(rows), np.uint8)]
        if format_ == Format.Q4_K:
            rows[:, 1] = 7.5 * scale

    set_scales(halves[:256], 1)
    set_scales(halves, spread / float(gguf.dequantize(blocks[:256], format_).std()))
    return blocks


def write_random(path: Path, name: str, mixture: str, sparse: bool = False) -> None:
    """A `sparse` file has only zeros, and takes no room. That is enough for `meshc explain`."""
    rng, writer = np.random.default_rng(0), start_file(path, name, RANDOM[name])
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{mixture}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    tensors, total = list(random_tensors(RANDOM[name], mixture)), 0
    for stem, dims, format_ in tensors:
        stored = gguf.quant_shape_to_byte_shape(dims, format_)
        size = int(np.prod(stored))
        writer.add_tensor_info(f"{stem}.weight", stored, np.dtype(np.uint8), size, format_)
        total += size + gguf.GGUF_DEFAULT_ALIGNMENT
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for stem, dims, format_ in [] if sparse else tensors:
        count = int(np.prod(dims)) // gguf.GGML_QUANT_SIZES[format_][0]
        if format_ == Format.F32:
            writer.write_tensor_data(np.ones(count, np.float32))
        else:
            spread = 1 if stem == "token_embd" else dims[1] ** -0.5
            writer.write_tensor_data(random_blocks(rng, count, format_, spread))
    writer.close()
    if sparse:
        with path.open("r+b") as file:
            file.truncate(path.stat().st_size + total)


def model_file(folder: Path, name: str, mixture: str, llama: Path | None = None) -> Path:
    """FOLDER/NAME-MIXTURE.gguf, made unless it is there. `llama` has llama.cpp's programs, if they
    are not on the PATH. A published model also comes in the mixture BF16."""
    path = folder / f"{name}-{mixture}.gguf"
    if path.exists():
        return path
    folder.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(".part")
    if name in RANDOM:
        write_random(unfinished, name, mixture)
    elif mixture == "BF16":
        write_published(unfinished, name)
    else:
        program = (llama or Path()) / "llama-quantize"
        output_of(program, model_file(folder, name, "BF16"), unfinished, mixture)
    return unfinished.rename(path)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="*", help=f"of {', '.join([*PUBLISHED, *RANDOM])}")
    parser.add_argument("--formats", default=",".join(FORMATS))
    parser.add_argument("--folder", type=Path, default=FOLDER)
    parser.add_argument("--llama", type=Path, help="the folder of llama.cpp's programs")
    args = parser.parse_intermixed_args()
    published = PUBLISHED if args.llama or shutil.which("llama-quantize") else {}
    for name in args.models or [*published, "random-1.1b"]:
        for mixture in args.formats.split(","):
            print(model_file(args.folder, name, mixture, args.llama), flush=True)


if __name__ == "__main__":
    main()
