"""Times a long conversation's tokens and labels beside `apply_chat_template`, which makes only its tokens.

python -m benchmarks.chat_reading
"""

import random
import timeit
from functools import partial
from importlib.resources import files
from typing import Any

import transformers

from msa_dist.data.chat import ChatEncoder
from msa_dist.data.conversation import conversation_of

TEMPLATES = ("qwen3", "qwen3_5_think", "llama3_1", "gptoss", "glm4moe")  # of those that TRL ships
WORDS = str(random.__doc__).split()


def seconds(tokenizer: Any, exchanges: int, words: int) -> tuple[float, float]:
    """Ours, and transformers'."""
    draw, encoder = random.Random(0), ChatEncoder(tokenizer)
    roles = ["user", "assistant"] * exchanges
    messages = [{"role": role, "content": " ".join(draw.choices(WORDS, k=words))} for role in roles]

    def encode() -> None:
        conversation = conversation_of({"messages": messages}, "text")
        assert conversation is not None
        encoder.encode(conversation)

    best = partial(timeit.repeat, number=1, repeat=5)
    return min(best(encode)), min(best(partial(tokenizer.apply_chat_template, messages)))


def main() -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M")
    print("| template | words a message | s for 1,000 exchanges | over transformers | over 100 exchanges |")
    print("|---|---|---|---|---|")
    for name in TEMPLATES:
        tokenizer.chat_template = (files("trl") / f"chat_templates/{name}.jinja").read_text(encoding="utf-8")
        for words in (5, 40):
            (ours, theirs), (short, _) = (seconds(tokenizer, count, words) for count in (1000, 100))
            print(f"| {name} | {words} | {ours:.2f} | {ours / theirs:.1f} | {ours / short:.1f} |")


if __name__ == "__main__":
    main()
