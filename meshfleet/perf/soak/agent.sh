#!/bin/sh
# An agent of the soak, as a command or as `opencode run`. Its name says how it behaves.
[ "${1:-run}" = run ] || exit 0

run=${MESHFLEET_RUN##*/}
note() {
    printf '\n{"kind":"%s","run":"%s","turn":%d,"attempt":%d}\n' \
        "$1" "$run" "$MESHFLEET_TURN" "$MESHFLEET_ATTEMPT" >>"$HOME/journal"
}
event() { printf '{"type":"%s","sessionID":"ses_1","part":{%s}}\n' "$1" "$2"; }
request() { printf '{"jsonrpc":"2.0","id":%d,"method":"%s","params":{%s}}\n' "$@"; }

note began
[ -z "$1" ] || event step_start ''
sleep 0.3
case $MESHFLEET_AGENT_NAME in
    slow*) sleep 2 ;;
    flaky*) [ "$MESHFLEET_ATTEMPT" -gt 1 ] || { note failed; exit 1; } ;;
    doomed*) note failed; exit 1 ;;
    stubborn*) trap '' TERM; sleep 600; exit 1 ;;
    littering*) sleep 600 & ;;
    parent*)
        {
            request 1 initialize '"protocolVersion":"2025-06-18","capabilities":{},"clientInfo":{"name":"a","version":"1"}'
            request 2 tools/call '"name":"spawn_fleet","arguments":{"agents":[{"role":"child","prompt":"go","command":["soak-agent"]}]}'
        } | "$SOAK_PYTHON" -m meshfleet mcp >&2 ;;
esac
# Noted first: a CLI that is stopped just after its final result is rightly complete.
note succeeded
if [ -z "$1" ]; then
    echo "$run"
else
    event text "\"text\":\"$run\""
    event step_finish '"reason":"stop","tokens":{"input":1,"output":1,"reasoning":0,"cache":{"read":0,"write":0}}'
fi
