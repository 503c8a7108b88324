"""Starts the command, with Ctrl-C handled before the slow imports begin."""

import signal
import sys

from flax_cached_attn.cli.console import exit_interrupted


def main() -> int:
    signal.signal(signal.SIGINT, exit_interrupted)
    from flax_cached_attn.cli import command

    return command.main()


if __name__ == "__main__":
    sys.exit(main())
