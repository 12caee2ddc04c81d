#!/bin/sh
# ledger.sh ENTRY ACCOUNT AMOUNT
if [ "$1 $2" = "pay declined" ]; then
    echo '{"error": {"code": "CARD_DECLINED", "message": "the card was declined"}}'
    exit 1
fi
echo "{\"reference\": \"$1-$2-$3\"}"
