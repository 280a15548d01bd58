"""Check the prompt's token count against real tokenizers.

python bench/tokens.py TOKENIZER... [--catalogs DIRECTORY] [--text FILE]...

A tokenizer is a `tokenizer.json`, a SentencePiece model or the name of a tiktoken encoding. The last two
need the extra `tokenizers`. `--catalogs` is a directory with gettext translations, such as
Django's package, and gives real text in many languages.
"""

import argparse
import base64
import gettext
import random
import re
import string
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from memoryd.context.tokens import count_tokens

SAMPLE_CHARS = 1000
SAMPLES_PER_TEXT = 30


def load_tokenizer(name: str) -> Callable[[str], int]:
    if name.endswith(".json"):
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(name)
        return lambda text: len(tokenizer.encode(text, add_special_tokens=False).ids)
    if Path(name).exists():
        from sentencepiece import SentencePieceProcessor

        model = SentencePieceProcessor(name)
        return lambda text: len(model.encode(text))
    import tiktoken

    encoding = tiktoken.get_encoding(name)
    return lambda text: len(encoding.encode_ordinary(text))


def generate_texts() -> dict[str, str]:
    rng = random.Random(1)

    def generate_characters(first_code_point: int, last_code_point: int, separator: str = "") -> str:
        return separator.join(chr(rng.randint(first_code_point, last_code_point)) for _ in range(3000))

    return {
        "base64": base64.b64encode(rng.randbytes(3000)).decode(),
        "hex": rng.randbytes(2000).hex(),
        "numbers": " ".join(str(rng.randrange(1000)) for _ in range(900)),
        "random letters": "".join(rng.choices(string.ascii_lowercase + "    ", k=3000)),
        "random emoji": generate_characters(0x1F300, 0x1F9FF, " "),
        "random Han": generate_characters(0x4E00, 0x9FFF),
        "random Hangul": generate_characters(0xAC00, 0xD7A3),
    }


def load_translations(directory: Path) -> dict[str, str]:
    sentences = defaultdict(list)
    for path in sorted(directory.rglob("*.mo")):
        with path.open("rb") as file:
            catalog = gettext.GNUTranslations(file)._catalog
        plain_texts = (
            text for key, text in catalog.items() if key and len(text) > 12 and not re.search("[%{<]", text)
        )
        sentences[path.parent.parent.name].extend(plain_texts)
    return {language: " ".join(texts) for language, texts in sentences.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tokenizers", nargs="+")
    parser.add_argument("--catalogs", type=Path)
    parser.add_argument("--text", type=Path, action="append", default=[])
    args = parser.parse_args()
    counters = {Path(name).name: load_tokenizer(name) for name in args.tokenizers}
    texts = generate_texts() | {path.stem: path.read_text("utf-8") for path in args.text}
    texts |= load_translations(args.catalogs) if args.catalogs else {}
    print(f"memoryd's count over the real one, lowest / mean: {', '.join(counters)}")
    ratios = []
    for name, text in texts.items():
        starts = range(0, len(text) - SAMPLE_CHARS + 1, SAMPLE_CHARS)[:SAMPLES_PER_TEXT]
        if samples := [text[start : start + SAMPLE_CHARS] for start in starts]:
            columns = [
                [count_tokens(sample) / count_real_tokens(sample) for sample in samples]
                for count_real_tokens in counters.values()
            ]
            ratios.append([ratio for column in columns for ratio in column])
            print(
                f"{name:16}", *(f"{min(column):5.2f} /{sum(column) / len(column):5.2f}" for column in columns)
            )
    all_ratios = [ratio for row in ratios for ratio in row]
    underestimate_count = sum(ratio < 1 for ratio in all_ratios)
    print(
        f"{len(ratios)} texts, {len(all_ratios)} counts, {underestimate_count} too low, lowest "
        f"{min(all_ratios):.3f}"
    )


if __name__ == "__main__":
    main()
