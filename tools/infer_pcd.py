#!/usr/bin/env python3
"""Predict boxes, point labels and the BEV map for scans: `lidarpan infer`."""

from lidarpan.cli import run_program

if __name__ == "__main__":
    run_program("infer")
