"""The `truefold` command."""
