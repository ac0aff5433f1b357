"""HTTP/1.0 and 1.1. `heads`, `bodies`, `requests` and `responses` do no I/O."""
