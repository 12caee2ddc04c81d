"""Reads one JSON document from stdin, and prints one. Logs go to stderr."""

import json
import sys


def main() -> int:
    words = json.load(sys.stdin)["text"].split()
    if not words:
        print(json.dumps({"error": {"code": "NO_WORDS", "message": "the text is empty"}}))
        return 1
    print(json.dumps({"words": len(words)}))
    return 0


if __name__ == "__main__":
    sys.exit(main())
