"""`python -m ictlens`."""

from ictlens.cli import main

if __name__ == "__main__":
    main()
