"""Random worlds, each played on the virtual clock with and without the proxy."""
