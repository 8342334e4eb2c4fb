"""Starts the operator's process, which is in `process`."""

from quartet_server.contract.signals import exit_on_sigterm

if __name__ == "__main__":
    exit_on_sigterm()  # the imports take seconds, and kopf sets its own handler only once it runs

    from quartet_operator.kube.process import main

    main()
