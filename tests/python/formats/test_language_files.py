"""What the readers of GGUF files and Hugging Face folders refuse, and what they pass over."""

import json
import re
import struct
from dataclasses import replace

import numpy as np
import pytest

from harness import error_of, meshc
from language_models import random_model

TINY = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 40}
ONES = np.ones(32, np.float32)


def refused(path, *words):
    return error_of(meshc("opt", path, *words, status=1))


def source(path, *words):
    return meshc("opt", path, *words).stdout


def end_tokens(path):
    return [int(id_) for id_ in re.findall(r"\d+", re.search(r"end_tokens.*", source(path))[0])]


def context_length(path, *words):
    return int(re.search(r"context\w* (\d+)", source(path, *words))[1])


def edited(model, **settings):
    return replace(model, config=model.config | settings)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("llama", {"model_type": "gpt_neox"}, '"gpt_neox", which is not supported; meshc knows'),
        ("llama", {"residual_multiplier": 0.2}, 'the setting "residual_multiplier" is unknown'),
        ("llama", {"quantization_config": {"bits": 4}}, '"quantization_config"'),
        ("llama", {"hidden_act": "relu"}, '"hidden_act" is "relu"'),
        ("llama", {"hidden_size": "32"}, '"hidden_size" is "32", but must be a whole number'),
        ("llama", {"hidden_size": None}, '"hidden_size" is missing'),
        ("llama", {"rope_theta": None}, 'rope_theta" is missing'),
        ("llama", {"num_hidden_layers": 10**9}, "from 1 to 1024"),
        ("llama", {"num_hidden_layers": 2}, 'lacks the tensor "model.layers.1.input_layernorm'),
        ("llama", {"num_key_value_heads": 3}, "4 heads cannot share 3"),
        ("llama", {"intermediate_size": 64}, "has the shape [32, 32], but the settings imply [64"),
        ("llama", {"attention_bias": True}, 'lacks the tensor "model.layers.0.self_attn.q_proj.b'),
        ("llama", {"rope_interleaved": True}, '"rope_interleaved" is true'),
        ("llama", {"sliding_window": 8}, '"sliding_window" is 8'),
        ("llama", {"partial_rotary_factor": 0.5}, '"partial_rotary_factor" is 0.5'),
        ("llama", {"rope_scaling": {"type": "mrope"}}, '"rope_scaling.rope_type" is "mrope"'),
        ("llama", {"rope_scaling": {"type": "linear"}}, '"rope_scaling.factor" is missing'),
        ("llama", {"rope_parameters": {"alpha": 2}}, '"rope_parameters.alpha" is unknown'),
        ("llama", {"eos_token_id": [2, "3"]}, '"eos_token_id" is [2, "3"]'),
        ("qwen2", {"tie_word_embeddings": False}, 'lacks the tensor "lm_head.weight"'),
        ("qwen2", {"model_type": "llama"}, 'has the tensor "model.layers.0.self_attn.k_proj.bias"'),
        ("qwen3", {"layer_types": ["linear_attention"]}, 'has "linear_attention"'),
        ("mixtral", {"num_experts_per_tok": 5}, "from 1 to 4"),
        ("gemma3_text", {"use_bidirectional_attention": True}, '"use_bidirectional_attention"'),
        ("phi3", {"rope_scaling": {"type": "su", "short_factor": [1]}}, "8 numbers above 0"),
    ],
)
def test_a_folder_is_refused_by_name(tmp_path, family, settings, message):
    assert message in refused(
        edited(random_model(family, **TINY), **settings).save_folder(tmp_path)
    )


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"general.architecture": "mamba"}, {}, '"mamba", which is not supported; meshc knows'),
        ({"general.type": "adapter"}, {}, '"general.type" is "adapter"'),
        ({"llama.logit_scale": 0.5}, {}, 'the setting "llama.logit_scale" is unknown'),
        ({"llama.block_count": None}, {}, '"llama.block_count" is missing'),
        ({"llama.attention.head_count_kv": [2, 1]}, {}, 'head_count_kv" is [2, 1]'),
        ({"llama.attention.causal": False}, {}, '"llama.attention.causal" is false'),
        ({"llama.rope.freq_base": float("nan")}, {}, '"llama.rope.freq_base" is "NaN"'),
        ({"llama.rope.dimension_count": 18}, {}, "cannot rotate 18 of a head's 16"),
        ({"llama.rope.scaling.type": "ntk"}, {}, '"llama.rope.scaling.type" is "ntk"'),
        ({"split.count": 2}, {}, 'must end in "-00001-of-00002.gguf"'),
        ({}, {"blk.0.attn_norm.bias": ONES}, 'has the tensor "blk.0.attn_norm.bias"'),
        ({}, {"blk.0.ffn_up.weight": None}, 'lacks the tensor "blk.0.ffn_up.weight"'),
        ({}, {"output_norm.weight": np.int32(ONES)}, '"output_norm.weight" is i32'),
        ({}, {"rope_freqs.weight": ONES}, '"rope_freqs.weight" must hold 8 floats'),
        ({}, {"rope_freqs.weight": 0 * ONES[:8]}, "no finite angles"),
    ],
)
def test_a_gguf_file_is_refused_by_name(tmp_path, metadata, tensors, message):
    path = random_model(**TINY).save_gguf(tmp_path / "m.gguf", metadata=metadata, tensors=tensors)
    assert message in refused(path)


def test_a_damaged_gguf_file(tmp_path):
    path = random_model(**TINY).stored_as("q4_0").save_gguf(tmp_path / "m.gguf")
    whole = path.read_bytes()
    rank = whole.index(b"token_embd.weight") + len("token_embd.weight")

    def patched(at, layout, value):
        return whole[:at] + struct.pack(layout, value) + whole[at + struct.calcsize(layout) :]

    for contents, message in [
        (b"", "is empty, not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1", "is a Git LFS pointer"),
        (whole[:100], "its header runs past its end"),
        (whole[:-40], "is truncated: it ends before the tensor"),
        (patched(4, "<I", 1), "has GGUF version 1"),
        (patched(4, ">I", 3), "big-endian"),
        (patched(8, "<Q", 2**63), "past the limits"),
        (patched(24, "<Q", 2**64 - 1), "its header runs past its end"),
        (patched(rank, "<I", 9), "has 9 axes"),
        (patched(rank + 4, "<Q", 33), "are not whole blocks of q4_0"),
        (patched(rank + 12, "<Q", 2**62), "impossible shape"),
        (patched(rank + 12, "<Q", 100), "its tensors overlap"),
        (patched(rank + 20, "<I", 21), '"token_embd.weight" has the type IQ3_S'),
        (patched(rank + 24, "<Q", 4), "is not aligned"),
    ]:
        path.write_bytes(contents)
        assert message in refused(path)


def test_a_set_of_gguf_files_must_be_whole(tmp_path):
    model = random_model(**TINY)
    first = model.save_gguf(tmp_path / "m.gguf", parts=3)
    second, third = (tmp_path / f"m-0000{i}-of-00003.gguf" for i in (2, 3))
    assert "is file 2 of a set of 3; give the first" in refused(second)
    third.write_bytes(second.read_bytes())
    assert f"{third}: repeats the tensor" in refused(first)
    third.unlink()
    assert f"{third}: cannot open" in refused(first)


def test_a_folder_must_be_whole(tmp_path):
    assert "is a folder without config.json" in refused(tmp_path)
    random_model(**TINY).save_folder(tmp_path, shards=2)
    shard, index = tmp_path / "model-00002-of-00002.safetensors", "model.safetensors.index.json"
    assert "name the folder" in refused(shard)
    shard.write_bytes(shard.read_bytes()[:-1])
    assert f"{shard}: is truncated" in refused(tmp_path)
    (tmp_path / index).write_text(json.dumps({"weight_map": {"x": "../model.safetensors"}}))
    assert "a file in the same folder" in refused(tmp_path)
    (tmp_path / index).rename(tmp_path / "pytorch_model.bin")
    assert "convert its PyTorch files" in refused(tmp_path)
    (tmp_path / "config.json").write_text('{\n"model_type": "llama",\n}')
    assert "config.json:3:1: is not valid JSON" in refused(tmp_path)


def test_remarks_change_nothing(tmp_path):
    model = random_model(**TINY)
    plain = source(model.save_folder(tmp_path))
    remarks = {"_name_or_path": "a/b", "architectures": ["LlamaForCausalLM"], "hidden_size": 32.0}
    remarks |= {"torch_dtype": "bfloat16", "transformers.js_config": {}, "rope_interleaved": False}
    remarks |= {"attention_dropout": 0.1, "unheard_of": None, "rope_scaling": None}
    remarks |= {"bad_words_ids": [[3]], "begin_suppress_tokens": [1], "eta_cutoff": 0.0}
    remarks |= {"max_new_tokens": 64, "task_specific_params": {}, "problem_type": "regression"}
    for encoding in ["utf-8-sig", "utf-16"]:
        text = json.dumps(model.config | remarks, indent=1)
        (tmp_path / "config.json").write_text(text, encoding, newline="\r\n")
        assert source(tmp_path) == plain


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"is_llama_config": True, "pretraining_tp": 1, "mlp_bias": False}),
        ("mixtral", {"output_router_logits": False, "router_aux_loss_coef": 0.02}),
        ("qwen2", {"max_window_layers": 21, "sliding_window": 32768, "use_sliding_window": False}),
        ("gemma3_text", {"attn_logit_softcapping": None, "cache_implementation": "hybrid"}),
        ("phi3", {"auto_map": {}, "embd_pdrop": 0.0, "resid_pdrop": 0.0, "attention_bias": False}),
    ],
)
def test_settings_that_published_models_have_change_nothing(tmp_path, family, settings):
    model = random_model(family, **TINY)
    plain = source(model.save_folder(tmp_path))
    usual = {"bos_token_id": 1, "pad_token_id": 0, "initializer_range": 0.02, "use_cache": True}
    usual |= {"attention_dropout": 0.0, "transformers_version": "4.40.2"}
    assert source(edited(model, **usual, **settings).save_folder(tmp_path)) == plain


def test_a_remark_of_older_qwen_files_changes_nothing(tmp_path):
    model, path = random_model("qwen2", **TINY), tmp_path / "m.gguf"
    plain = re.sub(r"offset\W+\d+", "", source(model.save_gguf(path)))
    model.save_gguf(path, metadata={"qwen2.use_parallel_residual": True})
    assert re.sub(r"offset\W+\d+", "", source(path)) == plain


def test_end_tokens(tmp_path):
    model = random_model(**TINY, eos_token_id=7)
    assert end_tokens(model.save_folder(tmp_path)) == [7]
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [9, 4], "top_k": 20}')
    assert end_tokens(tmp_path) == [9, 4]
    metadata = {"tokenizer.ggml.tokens": ["a", "<b>", "<|im_end|>", "<|im_end|>x", "", "<eos>"]}
    metadata["tokenizer.ggml.tokens"] += 34 * ["c"]
    metadata["tokenizer.ggml.eot_token_id"] = 11
    assert end_tokens(model.save_gguf(tmp_path / "m.gguf", metadata=metadata)) == [7, 11, 2, 5]


def test_context_length(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    longrope = {"rope_type": "longrope", "short_factor": [1] * 8, "long_factor": [2] * 8}
    stretched = random_model("qwen2", **TINY, rope_scaling=yarn)
    phi = random_model("phi3", **TINY, rope_scaling=longrope, original_max_position_embeddings=64)
    for model, own, most in (stretched, 2048, 2048), (phi, 64, 512):
        for path in model.save_folder(tmp_path), model.save_gguf(tmp_path / "m.gguf"):
            assert context_length(path) == own
            assert context_length(path, "--context", most) == most
            assert f"has a context of {most} tokens" in refused(path, "--context", most + 1)
