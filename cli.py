#!/usr/bin/env python3
"""Run onnxopt from a checkout."""

from onnxopt.cli import main

if __name__ == "__main__":
    main()
