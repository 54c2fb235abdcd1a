"""Compares the tokenizers that meshc makes from GGUF files with llama.cpp's test vectors.

    PYTHONPATH=build/python python tools/vocabularies.py FOLDER

FOLDER holds NAME.gguf, with texts in NAME.gguf.inp and their ids in NAME.gguf.out.
"""

import sys
from pathlib import Path

from meshc._text.language import Language


def main() -> int:
    wrong, paths = 0, sorted(Path(sys.argv[1]).glob("*.gguf"))
    for path in paths:
        tokenizer = Language(path).tokenizer
        texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
        lines = Path(f"{path}.out").read_text().splitlines()
        for text, line in zip(texts, lines, strict=True):
            ids = tokenizer.encode(text, add_special_tokens=False).ids
            if ids != list(map(int, line.split())):
                print(f"{path.name}: {text!r} gives {ids}, and not{line}")
                wrong += 1
        print(f"{path.name}: {len(texts)} texts")
    print(f"{wrong} differ")
    return int(wrong > 0 or not paths)


if __name__ == "__main__":
    sys.exit(main())
