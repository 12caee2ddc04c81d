"""Converts a local time from one time zone to another."""

import json
import sys
from datetime import datetime
from typing import NoReturn
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError


def fail(code: str, message: str) -> NoReturn:
    json.dump({"error": {"code": code, "message": message}}, sys.stdout)
    sys.exit(1)


def zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        fail("ZONE_UNKNOWN", f"there is no time zone {name!r}")


def main() -> None:
    request = json.load(sys.stdin)
    source, target = zone(request["from_zone"]), zone(request["to_zone"])
    try:
        local = datetime.fromisoformat(request["time"]).replace(tzinfo=source)
        converted = local.astimezone(target)
    except (ValueError, OverflowError) as error:
        fail("TIME_INVALID", str(error))
    if local.utcoffset() != local.replace(fold=1).utcoffset():
        fail("TIME_AMBIGUOUS", f"{request['time']} is skipped or repeated in {source}")
    json.dump({"time": converted.isoformat(), "weekday": f"{converted:%A}"}, sys.stdout)


if __name__ == "__main__":
    main()
