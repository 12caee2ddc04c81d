#!/usr/bin/env bash
# as-user.sh CHECKOUT PROGRAM ARG...: runs PROGRAM as an ordinary user. Run it as root.
set -euo pipefail

if [ -z "${OWN_MOUNTS-}" ]; then
    OWN_MOUNTS=1 exec unshare --mount "$0" "$@"
fi
checkout=$1
shift
as_user=(setpriv --reuid=54321 --regid=54321 --clear-groups)

# PostgreSQL wants its user to have a name. This too holds in this mount namespace only.
accounts=$(mktemp)
{ cat /etc/passwd && echo tester:x:54321:54321::/nonexistent:/bin/false; } >"$accounts"
chmod 644 "$accounts"
mount --bind "$accounts" /etc/passwd
rm "$accounts"

# A folder above the checkout may be closed to others. If so, in this mount namespace only, cover it
# with one that holds nothing but the checkout.
closed=
folder=$checkout
while [ "$folder" != / ]; do
    "${as_user[@]}" test -x "$folder" || closed=$folder
    folder=$(dirname "$folder")
done
if [ -n "$closed" ]; then
    exec 3<"$checkout"
    mount -t tmpfs -o mode=755 none "$closed"
    mkdir -p "$checkout"
    # Entry by entry, as the checkout itself may be the closed one.
    for entry in skills target; do
        mkdir "$checkout/$entry"
        mount --no-canonicalize --bind "/proc/self/fd/3/$entry" "$checkout/$entry"
    done
    exec 3<&-
    cd "$checkout"
fi
exec "${as_user[@]}" env -i PATH="/usr/local/bin:/usr/bin:/bin${SERVERS_PATH:+:$SERVERS_PATH}" \
    TEST_VENV="${TEST_VENV-}" CURRENT_NODE="${CURRENT_NODE-}" TEST_HOST_LACKS="${TEST_HOST_LACKS-}" "$@"
