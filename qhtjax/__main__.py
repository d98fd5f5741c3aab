"""`python -m qhtjax`, the same as the `qhtjax` command."""

from qhtjax.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
