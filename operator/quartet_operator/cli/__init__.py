"""The `quartet` command. Each subcommand imports its optional dependencies only when it runs."""
