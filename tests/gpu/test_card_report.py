"""`make test-card` reports each way that a check can end."""

from card_report import Check, report


def test_every_outcome_is_named_and_only_passing_or_skipping_is_success():
    checks = [
        Check("good", "echo fine", 20),
        Check("bad", "echo broken; false", 20),
        Check("measured", "false", 0, needs_hardware=True),
        Check("absent", "false", 0, program="no-such-sanitizer"),
    ]
    _, *sections = report(checks, 40, simulated=True)
    _, slow = report([Check("slow", "sleep 60", 1)], 0.1, simulated=True)
    assert [(text.splitlines()[0], bad) for text, bad in [*sections, slow]] == [
        ("## good: passed", False),
        ("## bad: FAILED", True),
        ("## measured: skipped, needs a real card", False),
        ("## absent: skipped, needs no-such-sanitizer", False),
        ("## slow: UNFINISHED", True),
    ]
    assert "fine" in sections[0][0] and "broken" in sections[1][0]
