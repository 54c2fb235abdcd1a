"""Runs the libFuzzer targets of a clang build: one for each reader, and one that compiles.

    CC=clang cmake -S . -B BUILD -DMESHC_SANITIZE=address,undefined,fuzzer-no-link
    cmake --build BUILD --target meshc fuzzers
    python tests/fuzz/run.py BUILD                      # a short run with a fixed seed
    python tests/fuzz/run.py BUILD --seconds 600 onnx   # a search, which keeps its corpus

Inputs that fail are left in BUILD/fuzz/TARGET/.
"""

import argparse
import gzip
import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import safetensors.numpy
from onnx import numpy_helper, parser

ROOT = Path(__file__).resolve().parents[2]
WEIGHT = np.linspace(-1, 1, 36 * 36, dtype=np.float32).reshape(36, 36)
HEADER = '<ir_version: 11, opset_import: ["" : 20, "local" : 1]>'
MODELS = [
    """attend (float[batch, 4, 6] x, int64[2] ids) => (y, z)
       <float[6] scale = {1, 2, 3, 4, 5, 6}, int64[4] heads = {0, 4, 2, 3}> {
         n = LayerNormalization <axis = -1> (x, scale)
         h = Reshape (n, heads)
         q = Transpose <perm = [0, 2, 1, 3]> (h)
         k = Transpose <perm = [0, 2, 3, 1]> (h)
         s = MatMul (q, k)
         p = Softmax (s)
         y = MatMul (p, q)
         z = Gather <axis = 1> (x, ids)
       }""",
    """convolve (float[2, 1, 5, 5] x, float[3, 1, 2, 2] w) => (y, b) {
         c = Conv <pads = [1, 0, 1, 0], strides = [1, 2], auto_pad = "NOTSET"> (x, w)
         m = MaxPool <kernel_shape = [2, 2]> (c)
         a, b = Split <axis = 1, num_outputs = 2> (m)
         y = ReduceMean <keepdims = 0> (a)
       }""",
    """repeat (float[3] x, bool c) => (y) <int64 n = {3}> {
         y = Loop (n, , x) <body = step (int64 i, bool go, float[3] v) => (go, next) {
           next = If (c) <then_branch = a () => (t) { t = local.Leak <slope = 0.5> (v) },
                          else_branch = b () => (e) { e = Add (v, x) }>
         }>
       }
       <domain: "local", opset_import: ["" : 20]>
       Leak <slope> (x) => (y) { y = LeakyRelu <alpha: float = @slope> (x) }""",
]
MESH = """# All fields.
mesh { name: "a" mesh_dimensions { name: 'x' size: 2 } global_device_ids: [0, 1] }
mesh < name: "b\\x41\\u00e9" global_device_ids: 0x2; use_xla_spmd: true, local_devices: "cpu" >
device_assignment: [2, 1, 0] host { ranks: [0, 1] } host { ranks: 2 }
place { nodes: "*" mesh: "a" } shard { tensor: "w" sharding_specs: ["unsharded", "x"] }
costs { gflops: 1.5e2f network_gbps: .5 }
"""


def annotated_model(external):
    text = "split (float[4, 36] x) => (y) { h = MatMul (x, w) y = Relu (h) }"
    model = parser.parse_model(HEADER + text)
    model.graph.initializer.append(numpy_helper.from_array(WEIGHT, "w"))
    if external:
        onnx.external_data_helper.set_external_data(model.graph.initializer[0], "w.npy", 128, 5184)
        model.graph.initializer[0].ClearField("raw_data")
    model.configuration.add(name="c", num_devices=4)
    first, second = model.graph.node
    first.metadata_props.add(key="pkg.torch.onnx.name_scopes", value="['', 'a.b', 'linear']")
    spec = first.device_configurations.add(configuration_id="c").sharding_spec.add(tensor_name="w")
    for key, group in (-1, [0, 1]), (-2, [2, 3]):
        spec.device.append(key)
        spec.index_to_device_group_map.add(key=key, value=group)
    spec.sharded_dim.add(axis=-1).simple_sharding.add(dim_value=36, num_shards=2)
    second.device_configurations.add(configuration_id="c", pipeline_stage=1)
    return model


def onnx_seeds(_build):
    models = [parser.parse_model(HEADER + text) for text in MODELS]
    models += [annotated_model(external) for external in (False, True)]
    return [model.SerializeToString() for model in models]


def meshir_seeds(_build):
    paths = [*ROOT.glob("examples/*.meshir"), *ROOT.glob("tests/lit/**/*.meshir")]
    return [path.read_bytes() for path in sorted(paths)]


def mesh_config_seeds(_build):
    command = ["protoc", f"-I{ROOT}/proto", "--encode=meshc.MeshConfig", "mesh.proto"]
    binary = subprocess.run(command, input=MESH.encode(), capture_output=True, check=True).stdout
    return [MESH.encode(), MESH.encode("utf-16"), binary]


def tensors_seeds(_build):
    def saved(save, *arrays):
        buffer = io.BytesIO()
        save(buffer, *arrays)
        return buffer.getvalue()

    arrays = [WEIGHT[:2, :3].copy(), np.arange(4), np.array([True]), np.zeros((0, 2), "f2")]
    return [
        *[saved(np.save, array) for array in [*arrays, WEIGHT[:3, :2].astype(">f8", order="F")]],
        *[numpy_helper.from_array(array).SerializeToString() for array in [*arrays, WEIGHT]],
        onnx.helper.make_tensor("t", onnx.TensorProto.INT8, [2], [1, -1]).SerializeToString(),
        saved(np.savez, *arrays),
        saved(np.savez_compressed, *arrays),
        safetensors.numpy.save({str(index): array for index, array in enumerate(arrays)}),
    ]


def prompt_seeds(_build):
    array = io.BytesIO()
    np.save(array, np.int32([[464, 2068]]))
    lines = b'{"ids": [1], "max_tokens": 2, "top_p": 0.5}\r\n\n{"ids": [2, 3], "max_tokens": 1,'
    lines += b' "logit_bias": {"4": -1.5}, "end_tokens": [5], "ignore_end_tokens": true}'
    return [b"464 2068\n7586\n", b"[[1, 2, 9223372036854775807]]", array.getvalue(), lines]


def journal_seeds(_build):
    return [(ROOT / "tests" / "data" / "journal-1" / "journal").read_bytes()]


def plan_seeds(build):
    source, plan = build / "fuzz" / "seed.onnx", build / "fuzz" / "seed.plan"

    def compiled(*words):
        subprocess.run(
            [build / "meshc", "compile", *words, "-o", plan], check=True, stdout=subprocess.DEVNULL
        )
        return plan.read_bytes()

    seeds = [compiled(ROOT / "examples" / "reshard.meshir")]
    for model, ranks in zip(onnx_seeds(build), "3224", strict=False):
        source.write_bytes(model)
        dims = ["--dim", "batch=3"] if b"batch" in model else []
        seeds.append(compiled(source, "-n", ranks, *dims))
    return seeds


def request_seeds(_build):
    inputs = [
        {"name": "f16", "datatype": "FP16", "shape": [2, 2], "data": [[1, -2.5e3], [np.nan, 0]]},
        {"data": [2**64 - 1], "name": "u64", "datatype": "UINT64", "shape": []},
        {"name": "bool", "datatype": "BOOL", "shape": [2], "parameters": {"binary_data_size": 2}},
    ]
    outputs = [{"name": "f16"}, {"name": "bool", "parameters": {"binary_data": True}}]
    text = json.dumps({"id": '"\U0001f600', "inputs": inputs, "outputs": outputs, "more": [None]})
    part = b'--b\r\nContent-Disposition: form-data; name="model"; filename=m.onnx\r\n\r\nx\r\n'
    body = text.encode() + b"\n\0\1"
    return [body, gzip.compress(body, mtime=0), 2 * part + b"--b--"]


def tuning_seeds(_build):
    levels = [{"tile_sizes": [6, 8, 4], "tile_interchange": [0, 2, 1], "hoist_padding": [1, 2, 0]}]
    config = {"options": levels, "expert": "SingleTiling3DPeel", "spec": "km,kn", "packed": True}
    config |= {"compile": "static", "b": 2, "m": 19, "n": 37, "k": 41, "gflops": 1.5}
    sizes = "# sizes\r\n4x4x4\r\n\t2 X 3 \xd7 4x5 # \u884c\n"
    return [json.dumps(config, indent=1).encode(), sizes.encode(), sizes.encode("utf-16")]


def language_models():
    sys.path.append(str(ROOT / "tests" / "python" / "support"))
    from language_models import FAMILIES, random_model

    sizes = {"hidden_size": 4, "intermediate_size": 4, "head_dim": 4, "vocab_size": 3}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    sizes |= {"original_max_position_embeddings": 64, "eos_token_id": 2}
    scalings = {
        "llama": {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4},
        "qwen2": {"rope_type": "yarn", "factor": 4.0},
        "phi3": {"rope_type": "longrope", "short_factor": [1, 2], "long_factor": [3, 4]},
    }
    for family in FAMILIES:
        own = {"moe_intermediate_size": 2} if family == "qwen3_moe" else {}
        yield random_model(family, **sizes, **own, rope_scaling=scalings.get(family))
    yield random_model(**sizes | {"hidden_size": 32}).stored_as("q4_0")


def gguf_seeds(build):
    path, metadata = build / "fuzz" / "seed.gguf", {"tokenizer.ggml.tokens": ["a", "<|end|>", ""]}
    metadata |= {"split.no": 0, "split.count": 1, "general.tags": ["b"]}
    return [model.save_gguf(path, metadata=metadata).read_bytes() for model in language_models()]


def hf_folder_seeds(build):
    seeds = []
    for model in language_models():
        folder = model.save_folder(build / "fuzz" / "seed")
        index = json.dumps({"weight_map": {"model.norm.weight": "shard"}}).encode()
        files = [(folder / "config.json").read_bytes(), b'{"eos_token_id": [1, 2]}', index]
        seeds.append(b"\0".join([*files, (folder / "model.safetensors").read_bytes()]))
    return seeds


# Each target's seeds, and the number of inputs in its short run.
TARGETS = {
    "onnx": (onnx_seeds, 8000),
    "compile": (onnx_seeds, 4000),
    "gguf": (gguf_seeds, 4000),
    "hf_folder": (hf_folder_seeds, 2000),
    "meshir": (meshir_seeds, 3000),
    "mesh_config": (mesh_config_seeds, 8000),
    "plan": (plan_seeds, 1500),
    "request": (request_seeds, 20000),
    "tensors": (tensors_seeds, 8000),
    "prompt": (prompt_seeds, 2000),
    "journal": (journal_seeds, 1000),
    "tuning": (tuning_seeds, 3000),
}


def fuzz(build, target, seconds):
    make_seeds, runs = TARGETS[target]
    folder = build / "fuzz" / target
    corpus = folder / ("corpus" if seconds else "short")
    if not seconds:
        shutil.rmtree(corpus, ignore_errors=True)
    corpus.mkdir(parents=True, exist_ok=True)
    np.save(folder / "w.npy", WEIGHT)
    for index, seed in enumerate(make_seeds(build)):
        (corpus / f"seed{index}").write_bytes(seed)
    length = [f"-max_total_time={seconds}"] if seconds else ["-seed=1", f"-runs={runs}"]
    limits = ["-timeout=30", "-rss_limit_mb=3072", "-max_len=16384"]
    command = [build / "tests" / f"fuzz_{target}", corpus, *length, *limits]
    result = subprocess.run(command, cwd=folder, stderr=subprocess.PIPE, check=False)
    log = result.stderr.decode(errors="replace").splitlines()
    print(f"{target}:", "\n".join(log[-80:] if result.returncode else log[-1:]), flush=True)
    return result.returncode == 0


def main():
    options = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    options.add_argument("build", type=Path)
    options.add_argument("targets", nargs="*", help=f"default: all of {', '.join(TARGETS)}")
    options.add_argument("--seconds", type=int, help="search for this long with each target")
    args = options.parse_intermixed_args()
    passed = [
        fuzz(args.build.resolve(), target, args.seconds) for target in args.targets or TARGETS
    ]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
