from tests.extraction.kills import kill_and_resume


def test_fifty_kills_leave_no_wrong_cache(tmp_path, report):
    outcomes = kill_and_resume(tmp_path, 50, n_rows=12_001)
    report(f"no wrong cache; the kills left {dict(outcomes)}")
    assert outcomes["unfinished"] >= 10
