"""Usage: expect_cat.py LOG. Waits for the server that writes LOG, and has it classify the cat."""

import json
import re
import sys
import time
from pathlib import Path
from urllib.request import urlopen

log = Path(sys.argv[1])
deadline = time.monotonic() + 120
while not (found := re.search(r"Demur is at http://\S+:(\d+)", log.read_text())):
    if time.monotonic() > deadline:
        sys.exit(f"The server did not start:\n{log.read_text()}")
    time.sleep(0.2)

address = f"http://127.0.0.1:{found[1]}"
with urlopen(f"{address}/static/samples/cat.jpg", timeout=60) as picture:
    cat = picture.read()
with urlopen(f"{address}/v1/predict", cat, timeout=60) as reply:
    label = json.load(reply)["prediction"]["label"]
if label != "cat":
    sys.exit(f"The cat was taken for: {label}")
