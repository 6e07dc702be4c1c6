"""Running the command in a process of its own."""

import sys

RUN_MAIN = "from llama_convert.convert.cli import main; main(prog_name='llama-convert')"
COMMAND = [sys.executable, "-c", RUN_MAIN]
