#!/bin/sh
# Reads the text from stdin, and prints one JSON document. Logs go to stderr.
set -eu

words=$(wc -w)
if [ "$words" -eq 0 ]; then
    echo '{"error": {"code": "NO_WORDS", "message": "the text is empty"}}'
    exit 1
fi
printf '{"words": %d}\n' "$words"
