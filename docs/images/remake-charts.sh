#!/bin/sh
# Remakes the charts of choosing-a-policy.md by running the commands that the page shows.
set -eu
cd "$(dirname "$0")/.."
grep '^retry-proxy simulate .* --svg images/' choosing-a-policy.md | sh -ev
