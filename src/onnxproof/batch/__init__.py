"""Many models at once: a manifest becomes jobs, each of which is one `export` or `verify` command."""
