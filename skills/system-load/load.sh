#!/bin/sh
# Needs only the shell, so it runs under every built-in policy.
set -eu

read -r one five fifteen _ </proc/loadavg
read -r uptime _ </proc/uptime
while read -r key kibibytes _; do
    case $key in
    MemTotal:) total=$((kibibytes * 1024)) ;;
    MemAvailable:) available=$((kibibytes * 1024)) ;;
    esac
done </proc/meminfo

printf '{"load": [%s, %s, %s], ' "$one" "$five" "$fifteen"
printf '"memory_total_bytes": %s, "memory_available_bytes": %s, ' "$total" "$available"
printf '"uptime_seconds": %s}\n' "$uptime"
