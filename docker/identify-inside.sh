#!/usr/bin/env bash
# What scripts/check-image runs inside an image, with its two videos in /input.
set -euo pipefail
[[ $(id --user) == 10001 ]]
python -c 'import socket; assert [name for _, name in socket.if_nameindex()] == ["lo"], "there is a network"'

gaitdef serve &
server=$!
trap 'kill $server && wait $server || true' EXIT
SECONDS=0
until python -c 'import httpx; httpx.get("http://127.0.0.1:8000/readyz").raise_for_status()' 2> /dev/null; do
    kill -0 $server && ((SECONDS < 180)) || exit 1
    sleep 0.5
done
echo "Ready after $SECONDS s."

gaitdef enroll walker /input/first
gaitdef identify /input/second --json | python -c '
import json, sys
answer = json.load(sys.stdin)
print("Identified as", answer["subject"])
assert answer["subject"] == "walker", answer'
