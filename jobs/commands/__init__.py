"""The `vitrail` command. Each command imports what it needs when called, so `--help` is quick."""
