from tests.support.chaos import FAULTS, drop_the_token_check, run_chaos


def test_nothing_is_lost_or_doubled_under_every_kind_of_fault():
    problems, injected, _ = run_chaos(400, FAULTS, seed=0)
    assert problems == []
    assert set(injected) == set(FAULTS)


def test_the_audit_fails_without_the_token_check():
    def is_doubling(problem):
        return "terminal event" in problem or "streamed as" in problem

    report = run_chaos(600, ["freeze"] * 8, 0, drop_the_token_check, is_enough=is_doubling)
    assert any(map(is_doubling, report.problems))
