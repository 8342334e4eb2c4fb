"""Streams one chat request over and over, and prints each outcome as a line of JSON. It runs in the toolbox pod.

The arguments are the URL and the number of clients. The first line of standard input is the request's body, and the
second stops the clients. Once all of them have stopped as they were told, a last line gives the number of outcomes.
`$RANDOM` in the body is another word in each request.
"""

import json
import sys
import threading
import urllib.error
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor

PAUSE_SECONDS = 0.2


def read_answer(url, body):
    with urllib.request.urlopen(url, body, timeout=400) as response:
        *events, last_event = [line.removeprefix(b"data: ") for line in response if line.strip()]
    assert last_event.strip() == b"[DONE]", last_event
    return "".join(json.loads(event)["choices"][0]["delta"].get("content", "") for event in events)


def keep_asking(url, body, stop):
    """Returns the number of outcomes that it has printed."""
    count = 0
    while not stop.is_set():
        try:
            outcome = read_answer(url, body.replace(b"$RANDOM", uuid.uuid4().hex.encode()))
        except urllib.error.HTTPError as error:
            outcome = {"failed": repr(error), "body": str(error.read())}
        except Exception as error:
            outcome = {"failed": repr(error)}
        sys.stdout.write(json.dumps(outcome) + "\n")  # one write, so that two clients' lines never mix
        sys.stdout.flush()
        count += 1
        stop.wait(PAUSE_SECONDS)
    return count


def main(url, clients):
    body = sys.stdin.readline().encode()
    stop = threading.Event()
    with ThreadPoolExecutor(int(clients)) as threads:
        counts = [threads.submit(keep_asking, url, body, stop) for _ in range(int(clients))]
        was_told_to_stop = sys.stdin.readline()  # this is empty if the connection was lost
        stop.set()
    if was_told_to_stop:
        print(sum(count.result() for count in counts), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
