"""`faltung bench --report`."""

from html.parser import HTMLParser

import pytest

HOSTILE = '<script>alert(1)</script><img/src="x">&amp;\''
LAYERS = f"x=2x8x12x12 w=8x8x3x3 name={HOSTILE}\nforward x=8x64x28x28 w=64x64x3x3 name=heavy\n"


class Page(HTMLParser):
    """The tags in order, each with its attributes and the text that follows it."""

    def __init__(self, path):
        super().__init__()
        self.tags = []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append({"tag": tag, "text": "", **dict(attributes)})

    def handle_data(self, data):
        if self.tags:
            self.tags[-1]["text"] += data

    def all(self, tag):
        return [one for one in self.tags if one["tag"] == tag]

    def texts(self, tag):
        return [one["text"].strip() for one in self.all(tag)]


def test_it_shows_times_picks_and_a_roofline(faltung, tmp_path, device):
    flags = ["--report", "page.html", "--device", device]
    # Without TF32, no engine of cuDNN's need pass the check on long sums.
    flags += ["--with", "allow_tf32=1"] * (device == "cuda")
    results = faltung.json("bench", "-", *flags, stdin=LAYERS)["results"]
    page = Page(tmp_path / "page.html")

    seconds = sorted((result["seconds"] for result in results), reverse=True)
    widths = [float(bar["style"].removeprefix("width:")[:-1]) for bar in page.all("div")]
    assert widths == pytest.approx([100 * one / seconds[0] for one in seconds], abs=0.06)
    assert "heavy forward f32 nchw" in page.texts("td")
    if device == "cpu":
        assert f"{results[3]['share_of_peak']:.0%}" in page.texts("td")
    else:
        assert f"{results[3]['speedup']:.2f}x" in page.texts("td")

    *light, heavy = page.all("circle")
    assert len(light) == 3
    assert all(float(dot["cx"]) < float(heavy["cx"]) for dot in light)
    assert all(float(dot["cy"]) > float(heavy["cy"]) for dot in light)

    assert f"{HOSTILE} forward f32 nchw" in page.texts("td")
    assert any(text.startswith(HOSTILE) for text in page.texts("title"))
    assert not page.all("script") + page.all("img")
    assert not any("src" in tag or "href" in tag for tag in page.tags)


def test_a_failed_layer_is_on_the_page(faltung, tmp_path):
    layer = "forward x=1000000x1000x100000 w=1x1000x1"
    faltung("bench", layer, "--report", "page.html", "--device", "cpu", status=1)
    page = Page(tmp_path / "page.html")
    assert page.texts("strong") == ["1 of 1 passes failed."]
    assert page.texts("td")[1].startswith("FAILED: cannot allocate")


@pytest.mark.parametrize("path", ["missing/page.html", "."])
def test_a_place_that_cannot_be_written_fails_before_any_timing(faltung, path):
    done = faltung("bench", "x=1x1x4 w=1x1x2", "--report", path, status=1)
    assert f"cannot write {path}" in done.stderr
    assert done.stdout == ""
