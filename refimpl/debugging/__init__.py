"""Watching a run launch by launch: printing, saving, comparing and timing what each one does."""
