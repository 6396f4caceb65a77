"""Makes conversations of Python source, in which the user shows a function and the assistant documents it.

python -m benchmarks.chat_records FOLDER chat.jsonl
"""

import argparse
import ast
import json
import random
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

MOST_EXCHANGES, MOST_CHARACTERS = 12, 3000

Exchange = list[dict[str, str]]


def exchanges(source: bytes) -> Iterator[Exchange]:
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.FunctionDef) and len(node.body) > 1 and (answer := ast.get_docstring(node)):
            del node.body[0]
            question = f"Write the docstring of this function.\n\n{ast.unparse(node)}"
            if len(question) + len(answer) <= MOST_CHARACTERS:
                yield [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("output", type=Path)
    options, lengths = parser.parse_args(), random.Random(0)
    with options.output.open("w", encoding="utf-8") as output:
        for file in sorted(options.folder.rglob("*.py")):
            left = exchanges(file.read_bytes())
            while some := list(islice(left, lengths.randint(1, MOST_EXCHANGES))):
                print(json.dumps({"messages": [turn for exchange in some for turn in exchange]}), file=output)


if __name__ == "__main__":
    main()
