"""Starts the command, with Ctrl-C handled before the slow imports begin."""

import signal
import sys

from flax_cached_attn._console import exit_interrupted


def main() -> int:
    signal.signal(signal.SIGINT, exit_interrupted)
    from flax_cached_attn import cli

    return cli.main()


if __name__ == "__main__":
    sys.exit(main())
