"""The entry point of the `quartet` command. `python -m quartet_operator.cli` works in a tree that is not installed."""

import signal
import sys

from quartet_server.contract.signals import exit_on_sigterm


def start() -> None:
    # SIGTERM is how a server is meant to end. Any other command has been cut short by it.
    exit_on_sigterm(0 if sys.argv[1:2] == ["serve"] else 128 + signal.SIGTERM)

    from quartet_operator.cli.main import main  # the imports can take seconds

    main()


if __name__ == "__main__":
    start()
