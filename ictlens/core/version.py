"""The package's version, which stored files are stamped with."""

__version__ = "0.4.0"
