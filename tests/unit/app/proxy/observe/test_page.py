"""The page in Chromium, across refreshes, while the service behind it changes."""

import re
from uuid import uuid4

import httpx
import pytest
from playwright.sync_api import expect

from ray_epd.app.proxy.observe.trace import Stage, TargetsMs
from tests.support.browser import browser_page
from tests.support.scripted_service import DECODE, ENCODER, PREFILL, ready, scripted_service, worker

pytestmark = pytest.mark.ci
ALL_CLEAR = "No stage is holding requests up."
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
BOTTLENECK = {"role": "encoder", "reason": "busy 97% of the time", "command": "epd scale --encoder 2"}
DEATH = {"id": 2, "time": 1.7e9, "kind": "death", "message": "out of memory", "worker": DECODE, "failure": True}
START = {"id": 1, "time": 1.7e9, "kind": "start", "message": "All are ready", "worker": None, "failure": False}
TIMED = {"targets": TargetsMs(1000, 100), "predicted_first_token_ms": 550, "longest_gap_ms": 40}
# The page's timers run ten times as fast, and a test may shorten its patience.
HURRY = """{
  const later = setTimeout, timeout = AbortSignal.timeout;
  window.setTimeout = (call, ms) => later(call, ms / 10);
  AbortSignal.timeout = (ms) => timeout(window.patience ?? ms);
}"""


@pytest.fixture(scope="module")
def tab():
    with browser_page() as page:
        page.add_init_script(HURRY)
        yield page


@pytest.fixture
def page(tab):
    tab.set_viewport_size({"width": 1180, "height": 1000})
    tab.mouse.move(0, 0)
    yield tab
    tab.goto("about:blank")
    assert tab.problems == []


@pytest.fixture
def service(page):
    with scripted_service() as service:
        page.goto(f"{service.url}/epd/")
        expect(page.locator("#state")).to_have_text("Ready and serving requests.")
        yield service


def refreshed(page):
    """Returns once the page has asked anew for the status and the requests, and has drawn the answers."""
    for path in ("status", "requests") * 2:
        page.wait_for_event("request", lambda request, path=path: request.url.endswith(path))


def row(page, request_id):
    return page.locator("#requests details", has=page.locator("summary").get_by_text(request_id, exact=True))


def ids(count):
    return [f"chatcmpl-{uuid4()}" for _ in range(count)]


def enter(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"state": "starting", "serving": False, "replicas": {}}, "Starting and not serving"),
        ({"state": "degraded", "error": "No decode worker is ready"}, "No decode worker is ready"),
        ({"state": "failed", "serving": False, "workers": [], "error": "Too long"}, "Failed and not serving"),
        ({"state": "updating", "update": {"state": "running", "step": "replacing decode"}}, "replacing decode"),
        ({"workers": [worker(DECODE, "unreachable")]}, f"Out of service: {DECODE}"),
    ],
)
def test_only_a_ready_service_gets_the_all_clear(page, service, change, said):
    expect(page.get_by_text(ALL_CLEAR)).to_be_visible()
    service.status = ready() | change
    expect(page.locator("#state")).to_contain_text(said)
    expect(page.get_by_text(ALL_CLEAR)).to_have_count(0)
    service.status = ready()
    expect(page.get_by_text(ALL_CLEAR)).to_be_visible()


def test_an_untested_vllm_is_named(page, service):
    service.status["vllm"] = {"version": "0.99.0", "tested": False}
    expect(page.locator("#state")).to_contain_text("vLLM 0.99.0 is untested")


def test_there_is_no_all_clear_while_many_requests_miss_their_targets(page, service):
    service.status["targets"] |= {"share_within": 0.23, "why_missed": "154 missed the ITL target"}
    expect(page.locator("#bottleneck")).to_contain_text("no stage is saturated now: 154 missed the ITL target")
    expect(page.get_by_text(ALL_CLEAR)).to_have_count(0)


def test_no_share_is_shown_of_what_there_was_none_of(page, service):
    service.status["workers"] = [worker(PREFILL), worker(DECODE, "unreachable", busy=0)]
    service.begin("waits", first_token_ms=None)
    expect(row(page, "waits")).not_to_contain_text("cached")
    expect(page.locator("#flow")).not_to_contain_text(re.compile("reused|cached|skipped"))
    expect(page.locator("#flow .encoder")).not_to_contain_text("%")
    expect(page.locator("#workers tr", has_text=DECODE)).to_contain_text("\N{EN DASH}" * 3)
    service.serve("text", cached_tokens=50)
    expect(page.locator("#flow")).to_contain_text("50% of prompt tokens cached")
    expect(page.locator("#flow")).not_to_contain_text("reused")
    service.serve("image", media_encoded=3, media_reused=1)
    expect(page.locator("#flow")).to_contain_text("25% of media reused")


def test_a_request_of_low_priority_misses_no_target(page, service):
    service.serve("batch", priority=1, first_token_ms=1300, **TIMED)
    expect(row(page, "batch")).to_contain_text("no targets apply")
    expect(row(page, "batch")).not_to_contain_text(re.compile("missed|over its target"))


def test_steps_events_and_an_update_that_was_undone_are_shown(page, service):
    starting = worker("decode-1-cd34", "probing", step="trial encode", step_seconds=185.2)
    update = {"id": 1, "state": "failed", "step": None, "error": "max_model_len is too large"}
    service.status |= {"error": f"Undone: {update['error']}", "update": update, "events": [START, DEATH]}
    service.status["workers"] = [worker(DECODE, outdated=True), starting]
    expect(page.locator("#workers")).to_contain_text("trial encode, for 3 min 5 s")
    expect(page.locator("#workers tr", has_text=DECODE)).to_contain_text("ready, outdated")
    expect(page.locator("#state .error")).to_have_text("Undone: max_model_len is too large")
    expect(page.locator("#events .message")).to_have_text([f"{DECODE}: out of memory", "All are ready"])
    expect(page.locator("#events .error")).to_have_count(1)


@pytest.mark.parametrize("failure", ["an error", "a hang", "an exit"])
def test_it_says_when_it_gets_no_answer(page, service, failure):
    if failure == "an exit":
        service.stop()
    else:
        page.evaluate("window.patience = 300")
        service.broken["status"] = 503 if failure == "an error" else None
    expect(page.locator("#silence")).to_contain_text("No answer from the server")
    expect(page.locator("#state")).to_have_text("Unknown; it was last ready.")
    expect(page.get_by_text(ALL_CLEAR)).to_have_count(0)
    if failure != "an exit":
        service.broken.clear()
        expect(page.get_by_text(ALL_CLEAR)).to_be_visible()
        expect(page.locator("#silence")).to_be_hidden()


def test_the_state_does_not_wait_for_the_list_of_requests(page, service):
    service.broken["requests"] = 500
    expect(page.locator("#unlisted")).to_have_text("Requests are not updated: HTTP 500.")
    service.broken["requests"] = None
    page.wait_for_event("request", lambda request: request.url.endswith("requests"))
    service.status["state"] = "degraded"
    expect(page.locator("#state")).to_contain_text("Degraded")


def test_a_selected_command_stays_selected_and_goes_with_its_bottleneck(page, service):
    service.status["bottleneck"] = BOTTLENECK
    page.locator("#bottleneck code").click()
    service.status["bottleneck"] = BOTTLENECK | {"reason": "busy 88% of the time"}
    expect(page.locator("#bottleneck")).to_contain_text("88%")
    assert page.evaluate("String(getSelection())") == f"epd scale --encoder 2 --url {service.url}"
    service.status["bottleneck"] = None
    expect(page.locator("#bottleneck")).to_have_text(ALL_CLEAR)


def test_the_keyboard_opens_a_row_which_stays_in_place_and_is_followed_to_its_end(page, service):
    trace = service.begin("chatcmpl-slow")
    expect(slow := row(page, "chatcmpl-slow")).to_contain_text("running")
    page.get_by_label("Outcome").focus()
    page.keyboard.press("Tab")
    service.serve(*ids(3))
    refreshed(page)
    page.keyboard.press("Enter")
    expect(slow).to_have_attribute("open", "")
    top = slow.bounding_box()["y"]
    service.serve(*ids(210), "chatcmpl-last")
    refreshed(page)
    trace.abandoned = True
    service.finish(trace)
    expect(slow.locator("summary")).to_contain_text("abandoned")
    expect(slow.locator("summary")).to_be_focused()
    assert slow.bounding_box()["y"] == top
    page.get_by_role("button", name="show newer").click()
    expect(page.locator("#requests summary").first).to_contain_text("chatcmpl-last")
    expect(page.locator("#requests details")).to_have_count(30)


def test_a_click_and_a_selection_outlast_a_refresh(page, service):
    service.serve("chatcmpl-a")
    (summary := row(page, "chatcmpl-a").locator("summary")).hover()
    page.mouse.down()
    service.serve(*ids(40))
    refreshed(page)
    page.mouse.up()
    expect(row(page, "chatcmpl-a")).to_have_attribute("open", "")
    summary.click()
    page.mouse.move(0, 0)
    expect(page.locator("#requests details")).to_have_count(30)  # the list is no longer in use, so it moves on
    page.locator("#requests summary span").first.select_text()
    selected = page.evaluate("String(getSelection())")
    service.serve(*ids(40))
    refreshed(page)
    assert page.evaluate("String(getSelection())") == selected != ""


def test_the_search_finds_a_request_that_is_no_longer_listed(page, service):
    service.serve("chatcmpl-old&rare", error="It was given up.")
    service.serve(*ids(250))
    page.get_by_role("searchbox").fill("d&ra")
    expect(page.locator("#requests summary")).to_contain_text(["chatcmpl-old&rare"])
    refreshed(page)
    expect(page.get_by_role("searchbox")).to_be_focused()
    expect(page.locator("#listed")).to_have_text("1 found")
    expect(page.locator("#basis")).to_contain_text("last 200 requests")
    page.get_by_label("Outcome").select_option("resumed")
    expect(page.locator("#listed")).to_have_text("None found")
    page.get_by_role("searchbox").clear()
    page.get_by_label("Outcome").select_option("failed")
    expect(page.locator("#requests summary")).to_contain_text(["chatcmpl-old&rare"])
    assert httpx.get(f"{service.url}/epd/requests?outcome=lost", trust_env=False).status_code == 400


def test_each_outcome_is_named_also_in_a_flood_of_refusals(page, service):
    service.serve("cached", prefill=None)
    service.serve("moved", prefill=None, attempts=2, failed_on=["decode-9-dead"])
    service.serve("left", abandoned=True)
    service.serve("lost", error="It was given up.", status=503)
    with httpx.Client(base_url=service.url, trust_env=False) as client:
        for n in range(250):
            client.post("/v1/completions", json={"kv_transfer_params": 1}, headers={"X-Request-Id": f"bad-{n}"})
    for request_id, word in {"bad-249": "refused, HTTP 400", "moved": "resumed", "left": "abandoned"}.items():
        expect(row(page, request_id).locator("summary")).to_contain_text(word)
    expect(row(page, "lost").locator("summary")).to_contain_text("failed")
    expect(row(page, "moved")).to_contain_text("cut off on decode-9-dead, and resumed")
    expect(row(page, "bad-249")).to_contain_text("`kv_transfer_params` is not supported")
    expect(page.locator("#listed")).to_have_text("54 recent, 1 resumed, 1 abandoned, 50+ refused, 1 failed")
    expect(page.locator("#flow .decode")).to_contain_text("1 skipped prefill")


def test_the_targets_are_shown_as_far_as_the_server_knows_them(page, service):
    shown, targets = page.locator("#targets"), service.status["targets"]
    expect(shown).to_contain_text("94% within targets")
    expect(shown).to_contain_text("600 ms median TTFTpredicted 550 ms")
    expect(shown).to_contain_text("TTFT target: 2.00 s (derived; more for large requests)ITL target: 100 ms")
    targets |= {"share_within": 0.995, "partial": True}
    expect(shown).to_contain_text("99% within targetsof the last 200 requests of one proxy replica")
    targets |= {"requests": 0, "share_within": None, "first_token_ms": None, "predicted_first_token_ms": None}
    expect(shown).not_to_contain_text("%")


def test_a_queued_job_shows_as_waiting_and_its_request_is_marked_once_it_has_missed(page, service):
    stage = Stage("encode", ENCODER, 0, waiting=True)
    trace = service.begin("late", stages=[stage], first_token_ms=None, **TIMED)
    expect((late := row(page, "late")).locator("summary")).to_contain_text("queued")
    expect(late.locator("i.encode > *")).to_have_class(["waiting"])
    late.locator("summary").press("Enter")
    expect(late.locator("tr.encode")).to_contain_text("waiting")
    stage.waiting, stage.queued_ms, stage.end_ms, trace.first_token_ms = False, 900, 1200, 1300
    service.finish(trace)
    expect(late.locator("summary")).to_contain_text("missed")
    expect(late.locator("summary")).to_be_focused()
    expect(late).to_contain_text("First token after 1.30 s (over its target of 1.00 s), predicted 550 ms.")
    expect(late.locator("tr.encode")).to_contain_text("900 ms")
    waiting, work, predicted, real = (
        late.locator(part).bounding_box() for part in (".waiting", "i.encode .work", ".predicted", ".waterfall b")
    )
    assert waiting["width"] == pytest.approx(3 * work["width"], rel=0.05) and waiting["height"] < work["height"]
    assert predicted["x"] < work["x"] < real["x"]


def test_a_request_within_its_targets_has_no_mark_and_a_late_prediction_stays_in_its_row(page, service):
    service.serve("early", **TIMED | {"predicted_first_token_ms": 90_000})
    expect(early := row(page, "early")).to_contain_text("It kept its targets.")
    expect(early.locator(".missed, .waiting")).to_have_count(0)
    whole, mark = (early.locator(part).bounding_box() for part in (".waterfall", ".predicted"))
    assert mark["x"] < whole["x"] + whole["width"]


@pytest.mark.parametrize("path", ["/epd", "/epd/"])
@pytest.mark.parametrize("prefix", ["", "/llm"])
def test_a_wrong_key_a_read_only_key_and_the_full_key(page, prefix, path):
    with scripted_service(prefix, ["ключ"], "watch") as service:
        service.serve("chatcmpl-a")
        service.status["bottleneck"] = BOTTLENECK
        assert page.goto(service.url + path).status == 401
        expect(page.locator("#login")).to_contain_text("This server needs a key.")
        enter(page, "wrong")
        expect(page.locator("#login")).to_contain_text("That key was not accepted.")
        expect(page.locator("main")).to_be_hidden()
        enter(page, "watch")
        expect(page.locator("#unlisted")).to_contain_text("need the admin key or an API key")
        expect(page.locator("#bottleneck code")).to_have_text(f"epd scale --encoder 2 --url {service.url}")
        expect(page.locator("#flow")).not_to_contain_text("skipped prefill")
        expect(page.locator("#targets")).to_contain_text("94% within targets")
        enter(page, "ключ")
        expect(row(page, "chatcmpl-a")).to_be_visible()
        expect(page.locator("#login")).to_be_hidden()
        expect(page.locator("#unlisted")).to_be_hidden()


def test_a_key_shows_its_own_requests_and_the_admin_key_everyones(page):
    with scripted_service(keys=["one", "two"], admin_key="ключ") as service:
        for key in ("one", "two"):
            service.serve(f"chatcmpl-{key}", key=key)
        page.goto(f"{service.url}/epd/")
        listed = page.locator("#requests summary > :first-child")
        enter(page, "one")
        expect(listed).to_have_text(["chatcmpl-one"])
        expect(page.locator("#login")).to_contain_text("only its own requests")
        expect(page.locator("#basis")).to_contain_text("1 requests of this key")
        enter(page, "ключ")
        expect(listed).to_have_text(["chatcmpl-two", "chatcmpl-one"])
        expect(page.locator("#login")).to_be_hidden()


def test_with_only_an_admin_key_the_page_asks_for_it(page):
    with scripted_service(admin_key="admin") as service:
        service.serve("chatcmpl-a")
        page.goto(f"{service.url}/epd/")
        expect(page.locator("#state")).to_contain_text("Ready")
        expect(page.locator("#login")).to_contain_text("Enter the admin key")
        enter(page, "admin")
        expect(row(page, "chatcmpl-a")).to_be_visible()


def test_without_a_key_the_page_needs_no_slash(page):
    with scripted_service("/llm") as service:
        assert page.goto(f"{service.url}/epd").status == 200
        expect(page.get_by_text(ALL_CLEAR)).to_be_visible()


def test_all_text_stays_text_and_fits_a_phone(page, service):
    page.set_viewport_size({"width": 390, "height": 800})
    text = MARKUP + "x" * 200
    workers = [worker(ENCODER, "loading", step=text, step_seconds=1), worker(PREFILL, "failed", error=text)]
    update = {"state": "running", "step": text}
    service.status |= {"error": text, "update": update, "events": [DEATH | {"message": text}], "workers": workers}
    service.status["bottleneck"] = BOTTLENECK | {"reason": text}
    stages = [Stage("prefill", PREFILL, 100_000, 300_000, 123_456_789, count=9, queued_ms=999_000)]
    service.serve(*ids(2), text, error=text, stages=stages, **TIMED | {"predicted_first_token_ms": 300_000})
    expect(page.locator("#requests details")).to_have_count(3)
    page.locator("#requests summary").first.click()
    refreshed(page)
    for part in ("state", "bottleneck", "workers", "events", "requests"):
        expect(page.locator(f"#{part}")).to_contain_text(MARKUP)
    assert page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    cut_off = "all => all.filter(n => n.scrollWidth > n.clientWidth || n.getBoundingClientRect().right > 390).length"
    assert page.locator("summary > :first-child, [open] > div, .message").evaluate_all(cut_off) == 0


def test_the_last_hour_shows_workers_by_role_and_the_share_within_targets(page, service):
    expect(page.locator("#history")).to_be_hidden()
    service.status["history"] = [
        {
            "time": 1.7e9 + 30 * n,
            "workers": {"encoder": n, "prefill": 1, "decode": 2},
            "judged": 10 * n,
            "within": 5 * n,
        }
        for n in range(2)
    ]
    expect(page.locator("#history")).to_contain_text("5 of 10 requests within targets")
    heights = page.locator("#history .chart span:last-child i").evaluate_all("bars => bars.map(b => b.style.height)")
    assert heights == ["25%", "25%", "50%", "50%", "50%"]
