"""The command line: the subcommands and their flags, and no logic."""
