from cueline.adapters.playhead import Playhead


def test_position_follows_marks_and_skips_overdue_ones():
    now_ms = 0
    playhead = Playhead(lambda: now_ms)
    first_mark = playhead.add_chunk(400)
    playhead.add_chunk(200)
    now_ms = 100
    assert playhead.get_unplayed_ms() == 500
    now_ms = 900  # the client has stalled
    assert playhead.get_unplayed_ms() == 220
    playhead.acknowledge_mark(first_mark)
    now_ms = 950
    assert playhead.get_unplayed_ms() == 150
    now_ms = 2100
    assert playhead.get_unplayed_ms() == 0


def test_mark_sent_before_a_clear_is_ignored():
    playhead = Playhead(lambda: 0)
    stale_mark = playhead.add_chunk(400)
    playhead.clear()
    playhead.add_chunk(300)
    playhead.acknowledge_mark(stale_mark)
    assert playhead.get_unplayed_ms() == 300
