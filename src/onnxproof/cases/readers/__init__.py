"""From the files that `--inputs` names to samples, one module per format."""
