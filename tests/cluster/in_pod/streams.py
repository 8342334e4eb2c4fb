"""Streams one chat request over and over, and prints each outcome as a line of JSON. It runs in the toolbox pod.

The arguments are the URL and the number of clients. The first line of standard input is the request's body, and the
second stops the clients.
"""

import json
import sys
import threading
import urllib.error
import urllib.request

PAUSE_SECONDS = 0.2


def read_answer(url, body):
    with urllib.request.urlopen(url, body, timeout=400) as response:
        *events, last_event = [line.removeprefix(b"data: ") for line in response if line.strip()]
    assert last_event.strip() == b"[DONE]", last_event
    return "".join(json.loads(event)["choices"][0]["delta"].get("content", "") for event in events)


def keep_asking(url, body, stop):
    while not stop.is_set():
        try:
            outcome = read_answer(url, body)
        except urllib.error.HTTPError as error:
            outcome = {"failed": repr(error), "body": str(error.read())}
        except Exception as error:
            outcome = {"failed": repr(error)}
        sys.stdout.write(json.dumps(outcome) + "\n")  # one write, so that two clients' lines never mix
        sys.stdout.flush()
        stop.wait(PAUSE_SECONDS)


def main(url, clients):
    body = sys.stdin.readline().encode()
    stop = threading.Event()
    for _ in range(int(clients)):
        threading.Thread(target=keep_asking, args=(url, body, stop)).start()
    sys.stdin.readline()
    stop.set()


if __name__ == "__main__":
    main(*sys.argv[1:])
