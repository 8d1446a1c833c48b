#!/usr/bin/env python3
"""Train a model: `lidarpan train`."""

from lidarpan.cli import main

if __name__ == "__main__":
    main("train")
