"""The n-gram proposer alone."""

from quartet_server.engine.generation.prompt_lookup import NgramProposer


def test_a_draft_is_what_followed_the_longest_match():
    assert NgramProposer().propose([1, 2, 3, 40, 41, 9, 2, 3, 50, 1, 2, 3], 5) == [40, 41]
    assert NgramProposer().propose([1, 2, 3], 5) == []
    assert NgramProposer().propose([256, 512, 0, 77, 1, 2], 5) == []  # their bytes match, one byte out of step


def test_drafts_that_are_rejected_become_rare():
    proposer = NgramProposer()
    drafts = 0
    for _ in range(1000):
        draft_tokens = proposer.propose([1, 2, 3, 1, 2], 5)
        if draft_tokens:
            proposer.record(len(draft_tokens), accepted=0)
            drafts += 1
    assert 10 < drafts < 25
