"""Runs the command line as `python -m megatrain`."""

from megatrain.cli import main

if __name__ == "__main__":
    main()
