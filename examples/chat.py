"""Chat with SmolLM2 from its int4 file: `python examples/chat.py smollm2-int4`. It needs the package `tokenizers`.

python -m onnxruntime_genai.models.builder -m HuggingFaceTB/SmolLM2-135M-Instruct -p int4 -e cpu -o smollm2-int4
"""

import sys

import einfuse
import numpy as np
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

LONGEST_REPLY = 256
SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"

tokenizer = Tokenizer.from_file(f"{sys.argv[1]}/tokenizer.json")
session = einfuse.Session(f"{sys.argv[1]}/model.onnx")
cache = session.state({"past_key_values.*": "present.*"})


def advance(tokens: list[int]) -> int:
    """Adds tokens to the conversation, and returns the likeliest next one."""
    inputs = {"input_ids": np.array([tokens]), "attention_mask": np.ones((1, cache.length + len(tokens)), np.int64)}
    return int(session.run(inputs, state=cache)["logits"][0, -1].argmax())


advance(tokenizer.encode(f"<|im_start|>system\n{SYSTEM}").ids)
print("> ", end="", flush=True)
for line in sys.stdin:
    turn = f"<|im_end|>\n<|im_start|>user\n{line.strip()}<|im_end|>\n<|im_start|>assistant\n"
    tokens, stream = tokenizer.encode(turn).ids, DecodeStream()
    for _ in range(LONGEST_REPLY):
        tokens = [advance(tokens)]
        if tokens == [tokenizer.token_to_id("<|im_end|>")]:
            break
        print(stream.step(tokenizer, tokens[0]) or "", end="", flush=True)
    print("\n> ", end="", flush=True)
