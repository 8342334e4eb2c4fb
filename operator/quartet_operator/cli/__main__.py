"""Runs the `quartet` command as `python -m quartet_operator.cli`, which works in a tree that is not installed."""

from quartet_operator.cli.main import main

if __name__ == "__main__":
    main()
