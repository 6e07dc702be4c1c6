"""Run llama.cpp's convert_hf_to_gguf.py many times in one process, since it imports slowly.

Started in llama.cpp's source folder, this prints "ready". It then reads a JSON list of arguments
from each line of its input, and answers each with a line: null, or the traceback.
"""

import json
import os
import sys
import traceback


def main():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever the converter prints goes to the log
    sys.path[0] = os.getcwd()  # it looks for its vocabularies there

    import conversion.base
    import convert_hf_to_gguf

    # It knows byte-level tokenizers only by their hashes, and so knows none of ours.
    conversion.base.TextModel.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
    # These expect the tokens, or the files, of their own makers' tokenizers.
    for name in ("Glm4", "Glm4Moe", "Glm4MoeLite", "Ernie4_5", "Gemma4", "Gemma4Unified"):
        suffix = "ForConditionalGeneration" if "Gemma" in name else "ForCausalLM"
        model = conversion.get_model_class(name + suffix)
        model.set_vocab = conversion.base.TextModel._set_vocab_gpt2
    print("ready", file=answers, flush=True)
    for line in sys.stdin:
        sys.argv[1:], failure = json.loads(line), None
        try:
            convert_hf_to_gguf.main()
        except (Exception, SystemExit):
            failure = traceback.format_exc()
        print(json.dumps(failure), file=answers, flush=True)


if __name__ == "__main__":
    main()
