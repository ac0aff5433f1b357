"""Builds the parts, connects them, and looks after signals, reloads and the drain."""
