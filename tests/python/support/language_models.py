"""Small language models with random weights, as Hugging Face folders and GGUF files.

    model = random_model("llama", num_hidden_layers=3)  # Keywords replace settings in config.json.
    model.save_folder(tmp_path / "folder", shards=2)
    model.stored_as("q4_0").save_gguf(tmp_path / "model.gguf")
    model.logits(ids), model.greedy([5, 6, 7], 20)

The last two are a plain NumPy decoder, which test_language_models.py checks against transformers.
"""

import json
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import safetensors.numpy

COMMON = {
    "vocab_size": 211,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "rope_theta": 5000.0,
    "tie_word_embeddings": False,
    "eos_token_id": None,
    "pad_token_id": None,
}
# By model_type: GGUF's architecture, and further settings.
FAMILIES = {
    "llama": ("llama", {}),
    "mistral": ("llama", {"sliding_window": 11}),
    "mixtral": ("llama", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3_moe": (
        "qwen3moe",
        {
            "num_experts": 6,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 96,
            "norm_topk_prob": True,
        },
    ),
    "gemma3_text": (
        "gemma3",
        {
            "num_hidden_layers": 3,
            "sliding_window": 9,
            "sliding_window_pattern": 2,
            "query_pre_attn_scalar": 16,
            "rope_local_base_freq": 300.0,
            "tie_word_embeddings": True,
        },
    ),
    "phi3": ("phi3", {"sliding_window": 13, "num_key_value_heads": 4}),
}
GGUF_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "self_attn.qkv_proj": "attn_qkv",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in "qkv"},
    **{f"self_attn.{x}_norm": f"attn_{x}_norm" for x in "qk"},
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "mlp.gate_up_proj": "ffn_up",
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in ["gate", "up", "down"]},
    "mlp.gate.": "ffn_gate_inp.",
    "block_sparse_moe.gate": "ffn_gate_inp",
}
FLOATS = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
# Where the blocks that gguf cannot make from floats have their 16-bit scales.
SCALES_AT = {"q2_k": [80, 82], "q3_k": [108], "q4_k": [0, 2], "q5_k": [0, 2], "q6_k": [208]}
SCALES_AT |= {"iq4_nl": [0], "iq4_xs": [0]}


def random_model(family="llama", seed=0, **settings):
    config = {"model_type": family, **COMMON, **FAMILIES[family][1], **settings}
    model, rng = LanguageModel(config), np.random.default_rng(seed)
    for name, shape in model.shapes().items():
        noise = rng.standard_normal(shape, np.float32)
        if "norm" in name:
            model.weights[name] = noise * 0.2 + (family != "gemma3_text")
        else:
            model.weights[name] = noise * (1.5 * shape[1] ** -0.5 if len(shape) == 2 else 0.3)
    return model


def blocks_like(matrix, kind, rng):
    """The matrix in that format if gguf can make it; else random blocks of about its size."""
    format_ = gguf.GGMLQuantizationType[kind.upper()]
    if kind not in SCALES_AT:
        return gguf.quantize(matrix, format_)
    elements, size = gguf.GGML_QUANT_SIZES[format_]
    blocks = rng.integers(0, 256, (matrix.size // elements, size), np.uint8)

    def set_scales(scale):
        for at, ratio in zip(SCALES_AT[kind], [1, 1.5 if kind == "q2_k" else 8], strict=False):
            blocks[:, at : at + 2] = np.float16([scale * ratio]).view(np.uint8)

    set_scales(1)
    set_scales(matrix.std() / gguf.dequantize(blocks, format_).std())
    return blocks.reshape(len(matrix), -1)


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


@dataclass
class LanguageModel:
    config: dict
    weights: dict = field(default_factory=dict)  # In f32, by their names in a folder.
    kind: str = "f32"
    stored: dict = field(default_factory=dict)  # The matrices as `kind`.

    def __getitem__(self, key):
        return self.config.get(key)

    @property
    def is_gemma(self):
        return self["model_type"] == "gemma3_text"

    @property
    def experts(self):
        return self["num_local_experts"] or self["num_experts"] or 0

    def experts_in(self, layer):
        sparse = (layer + 1) % (self["decoder_sparse_step"] or 1) == 0
        return self.experts if sparse and layer not in (self["mlp_only_layers"] or []) else 0

    def expert_names(self):
        """The block's name, and those of an expert's gate, up and down."""
        if self["model_type"] == "mixtral":
            return "block_sparse_moe", ["w1", "w3", "w2"]
        return "mlp", ["gate_proj", "up_proj", "down_proj"]

    def layer_shapes(self, layer):
        family, width, size = self["model_type"], self["hidden_size"], self["head_dim"]
        q, kv = self["num_attention_heads"] * size, self["num_key_value_heads"] * size
        inner = self["intermediate_size"]
        shapes = {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
        shapes["self_attn.o_proj"] = width, q
        if self.is_gemma:
            shapes |= {f"{x}_feedforward_layernorm": (width,) for x in ["pre", "post"]}
        if self.is_gemma or family.startswith("qwen3"):
            shapes |= {f"self_attn.{x}_norm": (size,) for x in "qk"}
        if family == "phi3":
            shapes["self_attn.qkv_proj"] = q + 2 * kv, width
            return shapes | {
                "mlp.gate_up_proj": (2 * inner, width),
                "mlp.down_proj": (width, inner),
            }
        shapes |= {f"self_attn.{x}_proj": (q if x == "q" else kv, width) for x in "qkv"}
        block, (gate, up, down) = self.expert_names()
        owners = [f"{block}.experts.{i}" for i in range(self.experts_in(layer))]
        if owners:
            shapes[f"{block}.gate"] = len(owners), width
            inner = self["moe_intermediate_size"] or inner
        for owner in owners or [block]:
            shapes |= {f"{owner}.{x}": (inner, width) for x in [gate, up]}
            shapes[f"{owner}.{down}"] = width, inner
        return shapes

    def shapes(self):
        table = self["vocab_size"], self["hidden_size"]
        shapes = {"model.embed_tokens.weight": table, "model.norm.weight": table[1:]}
        if not self["tie_word_embeddings"]:
            shapes["lm_head.weight"] = table
        biased = "self_attn.[qkv]_proj" if self["model_type"] == "qwen2" else "none"
        biased += "|self_attn.._proj" * bool(self["attention_bias"])
        biased += "|mlp.*" * bool(self["mlp_bias"])
        for layer in range(self["num_hidden_layers"]):
            for name, shape in self.layer_shapes(layer).items():
                shapes[f"model.layers.{layer}.{name}.weight"] = shape
                if re.fullmatch(biased, name):
                    shapes[f"model.layers.{layer}.{name}.bias"] = shape[:1]
        return shapes

    def stored_as(self, kind):
        """A model whose matrices are "f16", "bf16" or blocks such as "q4_k", and whose `weights`
        are exactly those. Routers, and rows that are no whole blocks, stay in f32."""
        model = replace(self, weights={**self.weights}, kind=kind, stored={})
        rng, format_ = np.random.default_rng(1), gguf.GGMLQuantizationType[kind.upper()]
        for name, x in self.weights.items():
            if (
                x.ndim < 2
                or ".gate.weight" in name
                or x.shape[1] % gguf.GGML_QUANT_SIZES[format_][0]
            ):
                continue
            if kind in FLOATS:
                model.stored[name] = x.astype(FLOATS[kind])
                model.weights[name] = model.stored[name].astype(np.float32)
            else:
                model.stored[name] = blocks_like(x, kind, rng)
                model.weights[name] = gguf.dequantize(model.stored[name], format_)
        return model

    # ---- Files

    def save_folder(self, folder, shards=1):
        """Blocks are saved as the f32 that they stand for."""
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config, indent=2))
        tensors = self.weights | (self.stored if self.kind in FLOATS else {})
        files = [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
        places = {name: files[i % shards] for i, name in enumerate(tensors)}
        for file in files:
            own = {name: x for name, x in tensors.items() if places[name] == file}
            path = folder / (file if shards > 1 else "model.safetensors")
            safetensors.numpy.save_file(own, path, {"format": "pt"})
        if shards > 1:
            (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
        return folder

    def gguf_name(self, name):
        after = "post_attention_norm" if self.is_gemma else "ffn_norm"
        for old, new in {**GGUF_NAMES, "post_attention_layernorm": after}.items():
            name = name.replace(old, new)
        return name

    def gguf_tensors(self, stacks=True):
        """By name: the array, and whether it is stored as `kind`."""
        tensors, (_, roles) = {}, self.expert_names()
        for name, weight in self.weights.items():
            x = self.stored.get(name, weight)
            if self.is_gemma and "norm" in name:
                x = x + 1
            if FAMILIES[self["model_type"]][0] == "llama" and re.search(r"\.[qk]_proj", name):
                halves = x.reshape(-1, 2, self["head_dim"] // 2, *x.shape[1:])
                x = halves.swapaxes(1, 2).reshape(x.shape)
            target = self.gguf_name(name)
            if match := re.fullmatch(r"(blk\.\d+)\.\w+\.experts\.(\d+)\.(\w+)\.weight", target):
                stem = f"{match[1]}.ffn_{['gate', 'up', 'down'][roles.index(match[3])]}"
                target = f"{stem}_exps.weight" if stacks else f"{stem}.{match[2]}.weight"
                if stacks:
                    x = np.stack([*tensors.get(target, [[]])[0], x])
            tensors[target] = x, name in self.stored
        rope = self["rope_scaling"] or {}
        if rope.get("rope_type") == "llama3":
            factors = self.plain_frequencies() / self.rotation(False)[0]
            tensors["rope_freqs.weight"] = np.float32(factors), False
        for key in ["short", "long"] if rope.get("rope_type") == "longrope" else []:
            tensors[f"rope_factors_{key}.weight"] = np.float32(rope[f"{key}_factor"]), False
        return tensors

    def gguf_settings(self):
        rope = self["rope_scaling"] or {}
        settings = {
            "block_count": self["num_hidden_layers"],
            "context_length": self["max_position_embeddings"],
            "embedding_length": self["hidden_size"],
            "feed_forward_length": self["intermediate_size"],
            "attention.head_count": self["num_attention_heads"],
            "attention.head_count_kv": self["num_key_value_heads"],
            "attention.key_length": self["head_dim"],
            "attention.value_length": self["head_dim"],
            "attention.layer_norm_rms_epsilon": self["rms_norm_eps"],
            "attention.sliding_window": self["sliding_window"],
            "attention.sliding_window_pattern": self["sliding_window_pattern"],
            "final_logit_softcapping": self["final_logit_softcapping"],
            "rope.dimension_count": 2 * len(self.plain_frequencies()),
            "rope.freq_base": self["rope_theta"],
            "rope.freq_base_swa": self["rope_local_base_freq"],
            "expert_count": self.experts or None,
            "expert_used_count": self["num_experts_per_tok"],
            "expert_feed_forward_length": self["moe_intermediate_size"],
        }
        if rope.get("rope_type") in ["linear", "yarn"]:
            settings["rope.scaling.type"] = rope["rope_type"]
            settings["rope.scaling.factor"] = rope["factor"]
        if rope.get("rope_type") in ["yarn", "longrope"]:
            settings["rope.scaling.original_context_length"] = self.original_context()
        if rope.get("rope_type") == "longrope":
            settings["rope.scaling.attn_factor"] = float(self.rotation(False)[1])
        architecture = FAMILIES[self["model_type"]][0]
        settings = {f"{architecture}.{key}": value for key, value in settings.items()}
        return settings | {"tokenizer.ggml.eos_token_id": self["eos_token_id"]}

    def save_gguf(self, path, parts=1, metadata=None, tensors=None, stacks=True):
        """Returns the path of the first file. `metadata` and `tensors` are added, and a None in
        them removes that entry. Without `stacks`, each expert has tensors of its own."""
        entries = self.gguf_tensors(stacks) | {k: (x, False) for k, x in (tensors or {}).items()}
        entries = {name: entry for name, entry in entries.items() if entry[0] is not None}
        each = -(-len(entries) // parts) if parts > 1 else 0
        writer = gguf.GGUFWriter(path, FAMILIES[self["model_type"]][0], split_max_tensors=each)
        for key, value in (self.gguf_settings() | (metadata or {})).items():
            writer.kv_data[0].pop(key, None)
            if type(value) is int:
                writer.add_uint32(key, value)
            elif value is not None:
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, (x, is_stored) in entries.items():
            x = np.ascontiguousarray(x)
            format_ = gguf.GGMLQuantizationType[self.kind.upper()] if is_stored else None
            writer.add_tensor(name, x.view(np.uint8) if is_stored else x, raw_dtype=format_)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return writer.format_shard_names(Path(path))[0]

    # ---- The reference

    def plain_frequencies(self, base=None):
        rotated = int(self["head_dim"] * (self["partial_rotary_factor"] or 1))
        return (base or self["rope_theta"]) ** -(np.arange(0, rotated, 2) / rotated)

    def original_context(self):
        key = "original_max_position_embeddings"
        return self[key] or self["rope_scaling"][key]

    def rotation(self, slides, length=0):
        """The frequencies, and the factor of their cosines and sines."""
        if slides and self.is_gemma:
            return self.plain_frequencies(self["rope_local_base_freq"]), 1
        plain, rope = self.plain_frequencies(), self["rope_scaling"] or {"rope_type": "default"}
        if rope["rope_type"] in ["default", "linear"]:
            return plain / rope.get("factor", 1), 1
        original = self.original_context()
        if rope["rope_type"] == "longrope":
            stretch = self["max_position_embeddings"] / original
            factors = rope["long_factor" if length > original else "short_factor"]
            return plain / factors, np.sqrt(1 + np.log(stretch) / np.log(original))
        turns = original * plain / (2 * np.pi)
        if rope["rope_type"] == "llama3":
            ends = [rope["low_freq_factor"], rope["high_freq_factor"]]
            return plain * np.interp(turns, ends, [1 / rope["factor"], 1]), 1
        first, last = np.log(turns[0] / np.array([32, 1])) / np.log(turns[0] / turns[1])
        ends = [max(np.floor(first), 0), np.ceil(last)]
        slowing = np.interp(np.arange(len(plain)), ends, [1, 1 / rope["factor"]])
        return plain * slowing, rope.get("attention_factor", 1 + 0.1 * np.log(rope["factor"]))

    def window(self, layer):
        if self.is_gemma:
            return self["sliding_window"] if (layer + 1) % self["sliding_window_pattern"] else None
        if self["model_type"].startswith("qwen") and not self["use_sliding_window"]:
            return None
        return self["sliding_window"] if layer >= (self["max_window_layers"] or 0) else None

    def linear(self, name, x):
        return x @ self.weights[f"{name}.weight"].T + self.weights.get(f"{name}.bias", 0)

    def norm(self, name, x):
        scale = self.weights[f"{name}.weight"] + self.is_gemma
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + self["rms_norm_eps"]) * scale

    def attend(self, name, x, window):
        heads, size, places = self["num_attention_heads"], self["head_dim"], np.arange(x.shape[1])
        if self["model_type"] == "phi3":
            q, kv = np.split(self.linear(f"{name}.qkv_proj", x), [heads * size], -1)
            parts = [q, *np.split(kv, 2, -1)]
        else:
            parts = [self.linear(f"{name}.{part}_proj", x) for part in "qkv"]
        parts = [part.reshape(*x.shape[:2], -1, size).swapaxes(1, 2) for part in parts]
        frequencies, gain = self.rotation(window, len(places))
        turn, pairs = gain * np.exp(1j * np.outer(places, frequencies)), len(frequencies)
        for i, part in enumerate("qk"):
            if f"{name}.{part}_norm.weight" in self.weights:
                parts[i] = self.norm(f"{name}.{part}_norm", parts[i])
            u, v, rest = np.split(parts[i], [pairs, 2 * pairs], -1)
            turned = (u + 1j * v) * turn
            parts[i] = np.concatenate([turned.real, turned.imag, rest], -1)
        q, k, v = (part.repeat(heads // part.shape[1], 1) for part in parts)
        scores = q @ k.swapaxes(2, 3) / np.sqrt(self["query_pre_attn_scalar"] or size)
        age = places[:, None] - places
        y = softmax(np.where((age >= 0) & (age < (window or np.inf)), scores, -np.inf)) @ v
        return self.linear(f"{name}.o_proj", y.swapaxes(1, 2).reshape(*x.shape[:2], -1))

    def feed(self, name, x):
        roles = [f"{name}.{role}" for role in self.expert_names()[1]]
        if self["model_type"] == "phi3":
            gate, up = np.split(self.linear(f"{name}.gate_up_proj", x), 2, -1)
        else:
            gate, up = self.linear(roles[0], x), self.linear(roles[1], x)
        slope = np.sqrt(2 / np.pi) * (1 + 0.044715 * gate**2) if self.is_gemma else 0.5
        return self.linear(roles[2], gate * (1 + np.tanh(slope * gate)) / 2 * up)

    def mix(self, name, x):
        shares = softmax(self.linear(f"{name}.gate", x))
        shares *= shares >= np.sort(shares)[..., [-self["num_experts_per_tok"]]]
        if self["model_type"] == "mixtral" or self["norm_topk_prob"]:
            shares /= shares.sum(-1, keepdims=True)
        return sum(
            shares[..., [i]] * self.feed(f"{name}.experts.{i}", x) for i in range(self.experts)
        )

    def logits(self, ids):
        """f32[batch, seq, vocabulary], computed in f64."""
        x = self.weights["model.embed_tokens.weight"][np.asarray(ids)].astype(np.float64)
        x *= np.sqrt(self["hidden_size"]) if self.is_gemma else 1
        for layer in range(self["num_hidden_layers"]):
            own = f"model.layers.{layer}."
            y = self.attend(
                own + "self_attn", self.norm(own + "input_layernorm", x), self.window(layer)
            )
            if self.is_gemma:
                x = x + self.norm(own + "post_attention_layernorm", y)
                y = self.feed(own + "mlp", self.norm(own + "pre_feedforward_layernorm", x))
                x = x + self.norm(own + "post_feedforward_layernorm", y)
            else:
                x = x + y
                block = self.mix if self.experts_in(layer) else self.feed
                x = x + block(
                    own + self.expert_names()[0], self.norm(own + "post_attention_layernorm", x)
                )
        head = "lm_head" if "lm_head.weight" in self.weights else "model.embed_tokens"
        logits, cap = self.linear(head, self.norm("model.norm", x)), self["final_logit_softcapping"]
        return np.float32(cap * np.tanh(logits / cap) if cap else logits)

    def greedy(self, prompt, count):
        """The next `count` tokens, whatever the end tokens are."""
        ids = list(prompt)
        for _ in range(count):
            ids.append(int(self.logits([ids])[0, -1].argmax()))
        return ids[len(prompt) :]

    def shortfall(self, prompt, tokens):
        """By how much the logit of any of the tokens lies below the largest at its place. A cache
        in 16 bits may tip a near tie, after which `greedy` would go another way."""
        logits = self.logits([[*prompt, *tokens]])[0, len(prompt) - 1 : -1]
        return (logits.max(-1) - logits[np.arange(len(tokens)), tokens]).max()
