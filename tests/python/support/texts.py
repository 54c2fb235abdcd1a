"""Small models with tokenizers, and the Python module as the build stages it."""

import importlib
import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from harness import Graph, reference
from language_models import random_model
from staged import import_staged

# The staged meshc-text runs on the first Python of the PATH.
os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"

SCRIPTS = [
    "The kettle's just boiled, and they'll pour 1234567 cups.\n\n  Twice!\t",
    "Übermorgen fährt der Zug um 07:45. Cafe\u0301 ou café ?",
    "Съешь ещё этих мягких булок. Γειά σου κόσμε. שלום עולם. مرحبا بالعالم ٣٤٥.",  # noqa: RUF001
    "東京は晴れです。你好，世界！안녕하세요. नमस्ते दुनिया। สวัสดีชาวโลก",  # noqa: RUF001
    "🦙 👩‍👩‍👧 🇳🇴 ✅ x<y <b>bold</b> [1] a_b-c/d\r\n",
]
CONTROLS = ["<|begin|>", "<|end|>"]
TEMPLATE = """\
{% for message in messages %}
<|begin|>{{ message.role }}
{{ message.content }}<|end|>
{% endfor %}
{% if add_generation_prompt %}
<|begin|>assistant
{% endif %}
"""


def staged(name="meshc"):
    import_staged()
    return importlib.import_module(name)


def byte_pair_tokenizer(size=420):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=CONTROLS, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(SCRIPTS, trainer)
    return tokenizer


def gguf_vocabulary(tokenizer, pre="gpt-2", template=TEMPLATE, end="<|end|>"):
    """The metadata that llama.cpp's converter writes for a byte-level tokenizer."""
    ids, added = range(tokenizer.get_vocab_size()), tokenizer.get_added_tokens_decoder()
    vocabulary = {
        "model": "gpt2",
        "pre": pre,
        "tokens": [tokenizer.id_to_token(i) for i in ids],
        "token_type": [(3 if added[i].special else 4) if i in added else 1 for i in ids],
        "merges": [" ".join(pair) for pair in json.loads(tokenizer.to_str())["model"]["merges"]],
        "eos_token_id": tokenizer.token_to_id(end),
    }
    metadata = {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    return metadata | {"tokenizer.chat_template": template}


def save_tokenizer(folder, tokenizer, **settings):
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def user(text):
    return {"role": "user", "content": text}


class ChatModel:
    """Random weights, so its replies are any bytes at all."""

    def __init__(self, folder, **settings):
        self.tokenizer = byte_pair_tokenizer()
        self.model = random_model(vocab_size=self.tokenizer.get_vocab_size(), **settings)
        self.folder = self.model.save_folder(folder / "small")
        config = self.model.config | {"architectures": ["LlamaForCausalLM"]}
        (self.folder / "config.json").write_text(json.dumps(config))
        save_tokenizer(self.folder, self.tokenizer, chat_template=TEMPLATE, eos_token="<|end|>")
        metadata = gguf_vocabulary(self.tokenizer)
        self.gguf = self.model.save_gguf(folder / "small.gguf", metadata=metadata)

    def ids(self, prompt):
        if not isinstance(prompt, str):
            turns = (f"<|begin|>{m['role']}\n{m['content']}<|end|>\n" for m in prompt)
            prompt = "".join(turns) + "<|begin|>assistant\n"
        return self.tokenizer.encode(prompt).ids

    def reply(self, prompt, count):
        ids = [*self.model.greedy(self.ids(prompt), count), end := CONTROLS.index("<|end|>")]
        return self.tokenizer.decode(ids[: ids.index(end)])


@dataclass
class SmallEncoder:
    """Each token's vector depends on its place, and on all tokens that are not masked."""

    folder: Path
    max_length: int = 24

    def __post_init__(self):
        self.tokenizer = byte_pair_tokenizer()
        self.tokenizer.add_tokens(["<lacking>"])
        self.tokenizer.post_processor = processors.TemplateProcessing(
            single="<|begin|> $A <|end|>", special_tokens=[(t, i) for i, t in enumerate(CONTROLS)]
        )
        save_tokenizer(self.folder, self.tokenizer, model_max_length=self.max_length)
        g, rng = Graph(), np.random.default_rng(0)
        ids, mask = (
            g.input(np.ones((1, 2), np.int64), name=name, shape=["batch", "seq"])
            for name in ("input_ids", "attention_mask")
        )
        # The table lacks the last token, so that a text can fail in a rank.
        table = rng.standard_normal((self.tokenizer.get_vocab_size() - 1, 16), np.float32)
        weights = g.Unsqueeze(g.Cast(mask, to=onnx.TensorProto.FLOAT), np.array([2]))
        x = g.Mul(g.Gather(table, ids), weights)
        around = g.Add(g.CumSum(x, np.array(1)), g.ReduceSum(x, np.array([1])))
        g.output(g.Sin(g.MatMul(around, rng.standard_normal((16, 8), np.float32) / 16)))
        self.model = g.model()
        (self.folder / "onnx").mkdir()
        onnx.save(self.model, self.folder / "onnx" / "model.onnx")
        self.tokenizer.enable_truncation(self.max_length)

    def state_pooling(self, settings, *modules):
        kinds = {"Transformer": "", "Pooling": "1_Pooling"} | dict.fromkeys(modules, "2")
        listed = [{"type": f"sentence_transformers.models.{k}", "path": kinds[k]} for k in kinds]
        (self.folder / "modules.json").write_text(json.dumps(listed))
        (self.folder / "1_Pooling").mkdir(exist_ok=True)
        (self.folder / "1_Pooling" / "config.json").write_text(json.dumps(settings))

    def tokens(self, text):
        """ONNX Runtime's vectors for the text by itself."""
        ids = np.array([self.tokenizer.encode(text).ids])
        [vectors] = reference(
            self.model, {"input_ids": ids, "attention_mask": ids * 0 + 1}
        ).values()
        return vectors[0]

    def vectors(self, texts):
        known = {text: self.tokens(text).mean(0) for text in set(texts)}
        means = np.array([known[text] for text in texts])
        return means / np.linalg.norm(means, axis=1, keepdims=True)
