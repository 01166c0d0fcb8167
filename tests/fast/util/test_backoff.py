from xce.util.backoff import Backoff


def test_delays_grow_to_the_longest_and_start_again_after_a_reset():
    backoff = Backoff(1, 10, factor=3)
    assert [backoff.next_delay() for _ in range(5)] == [1, 3, 9, 10, 10]
    backoff.reset()
    assert backoff.next_delay() == 1
