"""The subcommands of `lorikeet`."""
