"""The entry point of a worker pod: `python -m quartet_server.worker --settings FILE`."""

from quartet_server.contract.signals import exit_on_sigterm

if __name__ == "__main__":
    exit_on_sigterm()  # before the imports, which can take seconds

    from quartet_server.contract.settings import WorkerSettings
    from quartet_server.runtime import heap
    from quartet_server.runtime.process import run
    from quartet_server.worker.app import start

    heap.keep_small()
    run(WorkerSettings, start)
