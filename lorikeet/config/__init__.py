"""From the command line and the environment to `Settings`."""
