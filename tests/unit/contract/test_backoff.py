from quartet_server.contract.backoff import Backoff


def test_the_wait_doubles_up_to_the_longest():
    backoff = Backoff(first_seconds=10, longest_seconds=60)
    assert [backoff.after(failures) for failures in range(6)] == [0, 10, 20, 40, 60, 60]


def test_any_number_of_failures_gives_the_longest_wait():
    assert Backoff(first_seconds=0.5, longest_seconds=30).after(10**6) == 30
