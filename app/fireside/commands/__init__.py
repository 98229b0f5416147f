"""The subcommands. Each module has `add_arguments(parser)` and `execute(options)`, and its docstring is its help."""
