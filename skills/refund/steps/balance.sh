#!/bin/sh
# balance.sh USER AMOUNT. Each user stands for one way that a check can go.
case $1 in
short) echo "{\"error\": {\"code\": \"INSUFFICIENT_BALANCE\", \"details\": {\"missing\": $2}}}" ;;
busy) echo '{"error": {"code": "BANK_BUSY", "retryable": true}}' ;;
closed) echo '{"error": {"code": "ACCOUNT_CLOSED", "message": "the account is closed"}}' ;;
*) echo "{\"account\": \"$1\"}" && exit 0 ;;
esac
exit 1
