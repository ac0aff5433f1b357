"""Decisions only: no await, no clock, no random source and no I/O."""
