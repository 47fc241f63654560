"""The `iree-py` command. Each subcommand is a file with `add_arguments` and `run`."""
