"""Chat with a converted model, a line for each turn: `python chat.py model.bin`."""

import sys

from llama_convert.runtime import Decoder

context = Decoder(sys.argv[1]).context()
messages = []
for line in sys.stdin:
    messages.append({"role": "user", "content": line.strip()})
    answer = ""
    for text in context.generate(messages):  # it reads only what the context does not hold yet
        print(text, end="", flush=True)
        answer += text
    print()
    messages.append({"role": "assistant", "content": answer})
