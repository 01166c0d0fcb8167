from xce.util import charts
from xce.util.charts import DAY, Sample


def test_ticks_fall_on_round_local_times():
    assert charts.time_ticks(100, 3600, utc_offset=0) == (900, [900, 1800, 2700, 3600])
    assert charts.time_ticks(0, 7 * DAY, utc_offset=3600) == (2 * DAY, [n * DAY - 3600 for n in (1, 3, 5, 7)])


def test_a_time_series_is_drawn_to_scale():
    html = charts.time_series([Sample(0, 10, 1), Sample(10, 20, 4)], 4, [(10, "half")], str, str)
    assert 'class="line" d="M0,75.0 750,0.0H1000"' in html
    assert '<text x="50.0%" y="16" text-anchor="middle">half</text>' in html


def test_labels_stay_text():
    drawn = [
        charts.time_series([Sample(0, 10, 1)], 2, [(5, "<b>")], lambda _: "<b>", lambda _: "<b>", "<b>"),
        charts.histogram("<b>", {"<b>": 1}, lambda _: "<b>"),
        charts.share_bars("<b>", {"<b>": 1}),
    ]
    assert all("&lt;b&gt;" in html and "<b>" not in html for html in drawn)
