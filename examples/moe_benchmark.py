"""Time the grouped products of a mixture-of-experts layer beside the installed peers.

    python examples/moe_benchmark.py                                   # five named models
    python examples/moe_benchmark.py --model qwen --tokens 1024 --tokens 16384
    python examples/moe_benchmark.py --sizes 4096 1536 64 4 --concentration 0.3

It prints a table and writes moe.json and moe.png. The options are those of `gemm-planner bench`.
"""

import sys

from planner.cli import main

if __name__ == "__main__":
    sys.exit(main(["bench", "moe", "--json", "moe.json", "--plot", "moe.png", *sys.argv[1:]]))
