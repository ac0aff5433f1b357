"""The breaker's decisions. Start with `machine`, which opens with the rules."""
