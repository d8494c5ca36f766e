"""How many planted questions `data.decontaminate` finds, and how many clean documents it takes with them.

    python benchmarks/contamination.py QUESTIONS.jsonl CORPUS.txt... [--documents 100000]

The documents are cut from the text files, at random places. Each question goes into one of them, in another case and
with other spacing. Lines of the benchmark's `answer` column, if it has one, go into others, as clean text of its style.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path

CASES = (str.upper, str.lower, str.title, str.swapcase)
SPACES = ("  ", "\n", "\t", "\u00a0", " \r\n ", "")


def disguised(question: str, draw: random.Random) -> str:
    words = draw.choice(CASES)(re.sub(r"([.,?$])", r" \1 ", question) if draw.random() < 0.5 else question).split()
    return "".join(word + draw.choice(SPACES) for word in words)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions", type=Path, help="JSON Lines with a column `question`")
    parser.add_argument("corpus", type=Path, nargs="+", help="UTF-8 text files")
    parser.add_argument("--documents", type=int, default=100_000)
    options = parser.parse_args()
    rows, draw = list(map(json.loads, options.questions.read_bytes().splitlines())), random.Random(0)
    text = "".join(path.read_text(encoding="utf-8") for path in options.corpus)
    documents = [
        text[(at := draw.randrange(len(text))) : at + draw.randint(100, 900)] for _ in range(options.documents)
    ]
    places = draw.sample(range(len(documents)), 2 * len(rows))
    for planted, clean, row in zip(places[::2], places[1::2], rows, strict=True):
        cut = draw.randrange(len(documents[planted]))
        documents[planted] = f"{documents[planted][:cut]} {disguised(row['question'], draw)} {documents[planted][cut:]}"
        documents[clean] += row.get("answer", "")
    with tempfile.TemporaryDirectory() as folder:
        (corpus := Path(folder, "corpus.jsonl")).write_text(
            "".join(json.dumps({"text": each}) + "\n" for each in documents)
        )
        data = {"sources": [{"path": str(corpus)}], "cache_dir": folder}
        data["decontaminate"] = [{"path": str(options.questions), "column": "question"}]
        (config := Path(folder, "run.json")).write_text(
            json.dumps({"tokenizer": {"train": {"kind": "char"}}, "data": data})
        )
        command = [sys.executable, "-m", "framework", "prepare", config]
        listed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=900).stdout
    found, planted = {int(line) - 1 for line in re.findall(r"corpus\.jsonl:(\d+):", listed)}, {*places[::2]}
    lost, clean = found - planted, len(documents) - len(planted)
    print(f"found {len(found & planted):,} of {len(planted):,} planted questions, each with its line")
    print(f"lost {len(lost):,} of {clean:,} other documents ({len(lost) / clean:.3%})")
    print(f"{len(lost & {*places}):,} of those hold an answer")


if __name__ == "__main__":
    main()
