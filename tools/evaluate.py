#!/usr/bin/env python3
"""Score a model or saved predictions: `lidarpan evaluate`."""

from lidarpan.cli import main

if __name__ == "__main__":
    main("evaluate")
