import warnings

from tests.support.chaos import FAULTS, drop_the_token_check, find_old_tree, run_chaos


def test_nothing_is_lost_or_doubled_under_every_kind_of_fault(tmp_path):
    if not (old_tree := find_old_tree(tmp_path)):
        warnings.warn(
            "skipping the 0.1 producer: it needs the history, and redis-py 8.2", stacklevel=1
        )
    problems, injected, notes = run_chaos(400, FAULTS, seed=0, old_tree=old_tree)
    assert problems == []
    assert set(injected) == set(FAULTS)
    assert notes["rows by 0.1"] or not old_tree


def test_the_audit_fails_without_the_token_check():
    problems, *_ = run_chaos(300, ["freeze"] * 4, seed=0, patch=drop_the_token_check)
    assert any("terminal event" in problem or "streamed as" in problem for problem in problems)
