"""`python -m onnxproof`."""

from onnxproof.cli.main import main

main()
