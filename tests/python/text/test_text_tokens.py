"""Tokenizers from GGUF files, chat templates, and tokens turned back into text."""

import itertools
import json

import pytest
from tokenizers import AddedToken, Tokenizer

from language_models import random_model
from texts import (
    CONTROLS,
    SCRIPTS,
    TEMPLATE,
    byte_pair_tokenizer,
    gguf_vocabulary,
    save_tokenizer,
    staged,
    user,
)

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def from_gguf(folder, metadata):
    path = random_model().save_gguf(folder / "model.gguf", metadata=metadata)
    return staged("meshc._text.language").Language(path)


def from_folder(folder, tokenizer, template=TEMPLATE):
    save_tokenizer(folder, tokenizer, chat_template=template, eos_token="<|end|>")
    return staged("meshc._text.language").Language(folder)


def encode(language, prompt):
    return language.encode(prompt, 10_000, {})


def random_texts(rng, count):
    whole = "".join(SCRIPTS)
    for _ in range(count):
        starts = rng.integers(len(whole), size=4)
        yield "".join(whole[start : start + rng.integers(12)] for start in starts)


def test_a_vocabulary_gives_the_ids_of_its_tokenizer(tmp_path, rng):
    tokenizer = byte_pair_tokenizer()
    language = from_gguf(tmp_path, gguf_vocabulary(tokenizer))
    for text in [*SCRIPTS, "a<|end|> b", *random_texts(rng, 200)]:
        assert encode(language, text) == tokenizer.encode(text).ids
        assert language.decode(encode(language, text), special=True) == text


PIECES = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
PIECES += ["bc", "▁a", "ab", "▁abc", "▁", "a", "b", "c"]
SENTENCE_PIECE = {
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": PIECES,
    "tokenizer.ggml.scores": [-float(i) for i in range(len(PIECES))],
    "tokenizer.ggml.token_type": [2, 3, 3, *[6] * 256, *[1] * 8],
    "tokenizer.ggml.bos_token_id": 1,
}


def test_sentence_pieces_merge_by_score_and_fall_back_to_bytes(tmp_path):
    language = from_gguf(tmp_path, SENTENCE_PIECE)
    pieces = [PIECES[i] for i in encode(language, "abc cabc é</s>ab")]
    assert pieces == [
        *["<s>", "▁abc", "▁", "c", "a", "bc", "▁", "<0xC3>", "<0xA9>"],
        *["</s>", "▁a", "b"],
    ]
    assert language.decode([PIECES.index("▁a")]) == " a"
    assert language.decode([PIECES.index("▁a")], is_start=True) == "a"
    assert language.token_bytes(PIECES.index("<0xC3>")) == [0xC3]


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("pre", "newfangled", "pre is 'newfangled', so how to split text is not known"),
        ("pre", None, "pre is missing"),
        ("model", "rwkv", "model is 'rwkv'"),
        ("merges", None, "lacks tokenizer.ggml.merges"),
        ("merges", ["never seen"], "does not hold together"),
    ],
)
def test_an_unknown_vocabulary_is_refused(tmp_path, key, value, message):
    metadata = gguf_vocabulary(byte_pair_tokenizer()) | {f"tokenizer.ggml.{key}": value}
    with pytest.raises(staged().RefusedError, match=f"model.gguf: .*{message}"):
        from_gguf(tmp_path, metadata)


@pytest.mark.parametrize("normalized", [False, True])
def test_no_message_forges_a_control_token(tmp_path, rng, normalized):
    """The template joins the messages, and one of its tokens is not marked as special."""
    tokenizer = byte_pair_tokenizer()
    tokenizer.add_special_tokens([AddedToken("<|end|>", normalized=normalized)])
    tokenizer.add_tokens(["[TOOL]", "<b>"])
    template = "<|begin|>{% for m in messages %}{{ m.content | trim }}{% endfor %}[TOOL]<|end|>"
    language = from_folder(tmp_path, tokenizer, template)
    controls = [tokenizer.token_to_id(text) for text in ["<|begin|>", "[TOOL]", "<|end|>"]]
    parts = [*CONTROLS, "[TOOL]", "<", "<|", "end|>", "|end|>", "[TO", "OL]", "x", "<b>"]
    for _ in range(200):
        texts = ["".join(rng.choice(parts, 3)) for _ in range(2)]
        ids = encode(language, [user(text) for text in texts])
        assert [i for i in ids if i in controls] == controls
        assert tokenizer.decode(ids[1:-2]) == "".join(texts)
    innocent = "x<y <b>bold</b> [1]"
    expected = tokenizer.encode(f"<|begin|>{innocent}[TOOL]<|end|>").ids
    assert encode(language, [user(innocent)]) == expected


def test_a_token_that_begins_a_control_token_does_not_let_it_through(tmp_path):
    tokenizer = byte_pair_tokenizer()
    tokenizer.add_tokens(["<|"])
    ids = encode(from_folder(tmp_path, tokenizer, "{{ messages[0].content }}"), [user("a<|end|>")])
    assert tokenizer.token_to_id("<|end|>") not in ids
    assert tokenizer.decode(ids) == "a<|end|>"


def test_malformed_settings_are_refused(tmp_path):
    with pytest.raises(staged().RefusedError, match="settings is malformed"):
        from_folder(tmp_path, byte_pair_tokenizer(), [{"template": "without a name"}])


def test_a_commit_during_a_download_does_not_part_the_files(monkeypatch, tmp_path):
    commits = itertools.count()

    def download(_, name, revision=None):
        path = tmp_path / (revision or f"commit{next(commits)}") / name
        path.parent.mkdir(exist_ok=True)
        path.write_text('{"architectures": ["LlamaForCausalLM"]}')
        return path

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    folder = staged("meshc._text.hub").find_model("owner/name")
    assert (folder / "model.safetensors").exists() and (folder / "tokenizer.json").exists()


def test_a_broken_download_and_a_mistyped_path_are_refused(monkeypatch, tmp_path):
    def break_off(*_, **__):
        raise RuntimeError("peer closed the connection")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", break_off)
    monkeypatch.chdir(tmp_path)
    for name, cause in {"a/b": "cannot be downloaded: peer", "a/b.gguf": "no such file"}.items():
        with pytest.raises(staged().RefusedError, match=cause):
            staged("meshc._text.hub").find_model(name)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__[1].__subclasses__() }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("\n{% if %}", "line 2 of the chat template"),
        (None, "no chat template"),
    ],
)
def test_a_template_stays_in_its_sandbox(tmp_path, template, message):
    with pytest.raises(staged().RefusedError, match=message):
        encode(from_folder(tmp_path, byte_pair_tokenizer(), template), [user("{{ 1 + 1 }}")])


class Tokens:
    """Stands in for the ranks."""

    def __init__(self, ids, ending="length"):
        self.left, self.ending, self.finish_reason = list(ids), ending, None

    def __next__(self):
        self.finish_reason = None if self.left[1:] else self.ending
        return self.left.pop(0)

    def close(self):
        self.left = []


def test_pieces_are_whole_characters_and_end_before_a_stop_string(tmp_path, rng):
    language, reply = from_folder(tmp_path, byte_pair_tokenizer(300)), staged("meshc._text.reply")
    for text in filter(None, random_texts(rng, 300)):
        at = rng.integers(len(text))
        stop = [text[at : at + 3] + rng.choice(["", "§"]), text[-2:] + "§"]
        stream = reply.TextStream(Tokens(encode(language, text)), language, [], stop, False)
        pieces = list(stream)
        assert all(pieces)
        assert "".join(pieces) == text.partition(stop[0])[0]
        assert stream.finish_reason == ("stop" if stop[0] in text else "length")
        spelt = [byte for token in encode(language, text) for byte in language.token_bytes(token)]
        assert bytes(spelt) == text.encode()


def test_the_end_token_is_not_among_those_of_the_text_that_it_releases(tmp_path):
    language, reply = from_folder(tmp_path, byte_pair_tokenizer()), staged("meshc._text.reply")
    ids = encode(language, "x")
    stream = reply.TextStream(Tokens([*ids, 1], "end"), language, [], ["xy"], False)
    assert (next(stream), stream.text_tokens(0)) == ("x", ids)


@pytest.mark.full
def test_the_published_vocabulary_and_template_agree_with_transformers(tmp_path, rng):
    from huggingface_hub import hf_hub_download
    from transformers import AutoTokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(SMOL, "tokenizer.json"))
    with open(hf_hub_download(SMOL, "tokenizer_config.json")) as file:
        template = json.load(file)["chat_template"]
    language = from_gguf(tmp_path, gguf_vocabulary(tokenizer, "smollm", template, "<|im_end|>"))
    for text in [*SCRIPTS, *random_texts(rng, 500)]:
        assert encode(language, text) == tokenizer.encode(text).ids
    roles = ["system", "user", "assistant", "user", "user"]
    messages = [{"role": role, "content": text} for role, text in zip(roles, SCRIPTS, strict=True)]
    text = AutoTokenizer.from_pretrained(SMOL).apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False
    )
    assert encode(language, messages) == tokenizer.encode(text).ids
