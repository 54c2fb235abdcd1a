"""meshc chat, and meshc.Generator on text."""

import json
import os
import re
import select
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from harness import DEADLINE, MESHC, SHARED_MACHINE, error_of, meshc
from texts import ChatModel, gguf_vocabulary, staged, user

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return ChatModel(tmp_path_factory.mktemp("chat"), max_position_embeddings=1 << 17)


def test_a_gguf_file_alone_answers_a_prompt(small):
    messages = [{"role": "system", "content": "Be brief."}, user("-- Wer fährt? 🦙")]
    words = ["--system", "Be brief.", "--prompt", messages[1]["content"]]
    result = meshc("chat", small.gguf, *words, max_tokens=12, n=2)
    expected = small.reply(messages, 12).replace("\r\n", "\n").replace("\r", "\n")
    assert (result.stdout, result.stderr) == (expected + "\n", "")


def test_text_that_is_not_in_the_locales_encoding(small):
    result = subprocess.run(
        [MESHC, "chat", small.gguf, "--system=--", "--max-tokens=12"],
        input=b"Tea?\ncaf\xe9\n",
        env=SHARED_MACHINE | os.environ | {"PYTHONIOENCODING": "ascii:strict"},
        capture_output=True,
        timeout=DEADLINE,
    )
    reply = small.reply([{"role": "system", "content": "--"}, user("Tea?")], 12)
    assert not reply.isascii()
    assert result.stdout == reply.encode("ascii", "replace") + b"\n"
    assert result.stderr.startswith(b"meshc: error: character 4 of a text is not valid")


def test_the_generator_takes_strings_and_messages(small):
    first = [user("The kettle " * 30)]
    with staged().Generator(small.folder) as generator:
        replies = generator.generate(["The kettle", first], max_tokens=9)
        assert replies == [small.reply("The kettle", 9), small.reply(first, 9)]
        assert generator.generate("The kettle", max_tokens=9) == replies[0]
        ids = small.ids("The kettle")
        assert generator.generate([ids], max_tokens=3) == [small.model.greedy(ids, 3)]
        second = [*first, {"role": "assistant", "content": "Tea."}, user("And?")]
        with generator.stream(second, max_tokens=9) as stream:
            assert "".join(stream) == small.reply(second, 9)
        assert stream.cached_tokens > len(small.ids(first)) - 32
        with pytest.raises(
            staged().RefusedError, match=r'messages\[0\] must have just a "content"'
        ):
            generator.generate([{"role": "tool", "content": "4"}])


class Terminal:
    def __init__(self, *words):
        self.master, slave = os.openpty()
        self.process = subprocess.Popen(
            ["setsid", "--ctty", MESHC, *map(str, words)],
            **dict.fromkeys(["stdin", "stdout", "stderr"], slave),
            env=SHARED_MACHINE | os.environ | {"TERM": "xterm", "INPUTRC": os.devnull},
        )
        os.close(slave)
        self.unread = b""

    def type(self, keys):
        os.write(self.master, keys.encode())

    def expect(self, pattern):
        """What was shown up to that."""
        while not (found := re.search(pattern.encode(), self.unread, re.S)):
            assert select.select([self.master], [], [], DEADLINE)[0], self.unread
            self.unread += os.read(self.master, 1 << 16)
        shown, self.unread = self.unread[: found.start()], self.unread[found.end() :]
        return shown.decode(errors="replace").replace("\r\n", "\n")


def test_a_conversation_in_a_terminal(small):
    def shown(messages):
        return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", small.reply(messages, 8))

    terminal = Terminal("chat", small.folder, "--max-tokens", 8)
    statistics = r"\[8 tokens, [\d.]+ tokens/s; cut at --max-tokens\]"
    try:
        terminal.expect("> ")
        terminal.type("kettlx\x7fe\x01The \r")  # Backspace, and Ctrl-A to the line's start.
        first = [user("The kettle")]
        assert terminal.expect(statistics).endswith(shown(first) + "\n")
        terminal.expect("> ")
        terminal.type("\x1b[A\r")  # The line before.
        second = [*first, {"role": "assistant", "content": small.reply(first, 8)}, *first]
        assert terminal.expect(statistics).endswith(shown(second) + "\n")
        terminal.type("/clear\rThe kettle\r")
        assert terminal.expect(statistics).endswith(shown(first) + "\n")
        terminal.expect("> ")
        terminal.type("\x04")
        assert terminal.process.wait(DEADLINE) == 0
    finally:
        terminal.process.kill()


def last_descendant(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for path in lists for child in path.read_text().split()]
    return last_descendant(children[-1]) if children else pid


def test_control_c_or_a_lost_rank_stops_the_reply_and_not_the_conversation(small):
    """A reply would go on for 131,072 tokens."""
    terminal = Terminal("chat", small.gguf, "--ignore-end-tokens", "--temperature", 1)
    try:
        for _ in range(2):
            terminal.expect(r"2004h> ")
            terminal.type("Go on\r")
            terminal.expect("Go on.{100}")
            terminal.type("\x03")
            terminal.expect(r"tokens/s; stopped\]")
        terminal.type("Go on\r")
        terminal.expect("Go on.{100}")
        os.kill(last_descendant(terminal.process.pid), signal.SIGKILL)
        terminal.expect(r"the next turn starts the ranks again\]")
        terminal.type("/exit\r")
        assert terminal.process.wait(DEADLINE) == 0
    finally:
        terminal.process.kill()


def test_it_says_what_to_install(small, tmp_path):
    alone = shutil.copy(MESHC, tmp_path)
    result = subprocess.run([alone, "chat", small.gguf], env={"PATH": ""}, capture_output=True)
    assert (result.returncode, b"pip install '.[text]'" in result.stderr) == (2, True)
    (tmp_path / "tokenizers.py").write_text("raise ModuleNotFoundError(name='tokenizers')")
    result = meshc("chat", small.gguf, env={"PYTHONPATH": str(tmp_path)}, status=2)
    assert "tokenizers is missing; in meshc's sources, run: pip install" in error_of(result)


@pytest.mark.full
def test_the_published_model_gives_the_replies_of_transformers(tmp_path):
    import numpy as np
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from language_models import LanguageModel

    question = "Name three colours, in French. 🎨"
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    inputs = tokenizer.apply_chat_template(
        [user(question)], add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    ids = model.generate(**inputs, max_new_tokens=24, do_sample=False)[0]
    expected = tokenizer.decode(ids[inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    assert meshc("chat", SMOL, prompt=question, max_tokens=24, n=2).stdout == expected + "\n"

    folder = staged("meshc._text.hub").find_model(SMOL)
    config = json.loads((folder / "config.json").read_text()) | {"head_dim": 64}
    weights = {name: np.float32(x.detach()) for name, x in model.named_parameters()}
    words = tokenizer.backend_tokenizer, "smollm", tokenizer.chat_template, "<|im_end|>"
    path = tmp_path / "smol.gguf"
    LanguageModel(config, weights).stored_as("bf16").save_gguf(
        path, metadata=gguf_vocabulary(*words)
    )
    assert meshc("chat", path, prompt=question, max_tokens=24).stdout == expected + "\n"
    path.unlink()
