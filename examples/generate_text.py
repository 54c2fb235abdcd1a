"""Continues a text with a decoder, and prints the words as they come.

    python examples/generate_text.py gpt2.onnx openai-community/gpt2 "Once upon a time" -n 2

The tokenizer is a name on the Hugging Face Hub, or a tokenizer.json. Further options go to
`meshc generate`. Needs tokenizers<1.
"""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

HERE = Path(__file__).resolve().parent
MESHC = os.environ.get("MESHC") or shutil.which("meshc") or str(HERE.parent / "build" / "meshc")
END_TOKENS = ["<|endoftext|>", "</s>", "<|im_end|>", "<|end_of_text|>", "<|eot_id|>"]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("model")
    parser.add_argument("tokenizer")
    parser.add_argument("text")
    parser.add_argument("--max-tokens", default="64")
    args, options = parser.parse_known_args()
    load = Tokenizer.from_file if Path(args.tokenizer).is_file() else Tokenizer.from_pretrained
    tokenizer = load(args.tokenizer)
    for token in map(tokenizer.token_to_id, END_TOKENS):
        options += [] if token is None else ["--end-token", str(token)]

    # One character may take several tokens, and a token's spacing depends on those before it.
    prompt = tokenizer.encode(args.text).ids
    words = DecodeStream(skip_special_tokens=True)
    for token in prompt:
        print(words.step(tokenizer, token) or "", end="", flush=True)
    with tempfile.NamedTemporaryFile("w") as file:
        print(*prompt, file=file, flush=True)
        options += ["--prompt-ids", file.name, "--max-tokens", args.max_tokens]
        command = [MESHC, "generate", args.model, *options]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            for line in process.stdout or []:
                print(words.step(tokenizer, int(line)) or "", end="", flush=True)
    print()
    return process.returncode


if __name__ == "__main__":
    sys.exit(main())
