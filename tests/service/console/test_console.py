"""The console in headless Chromium. One module, so that one browser and one service serve it."""

import httpx
import pytest
from support.online import GET
from support.osv import affected, record

pytestmark = pytest.mark.slow

MARKUP = '<img src=x onerror="window.ran=1"><b>bold</b>'
# Each with something that shows once it has loaded.
PANELS = {
    "Snapshots": ".tree .row",
    "Runs": ".listing > *",
    "Workspaces": ".listing > *",
    "Exposure": "form",
    "Bans": ".listing > *",
    "Network": ".listing > *",
    "Principals": ".listing table",
    "Ladder": ".ladder",
    "Playground": ".editor",
    "SPARQL": ".library > * + *",
    "Ontology": ".primary:enabled",
    "Versions": ".listing table",
}


def make(service, name, **recipe):
    reply = service.http.post("/snapshots", json={"name": name, "setup": repr(name), **recipe})
    return reply.raise_for_status().json()


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def part(page, name):
    return page.get_by_role("group", name=name, exact=True)


def press(scope, name):
    """Waits until the button is enabled. One that is still busy would ignore the key."""
    scope.get_by_role("button", name=name, exact=True, disabled=False).press("Enter")


def paste(page, editor, text):
    """Replace an editor's text in one input event. `fill` sends some for every line."""
    area = page.get_by_role("textbox", name=editor)
    area.clear()
    area.evaluate(
        "(area, text) => { area.value = text; area.dispatchEvent(new InputEvent('input')) }", text
    )


def submit(page, editor, text):
    paste(page, editor, text)
    page.keyboard.press("Control+Enter")


def test_only_its_own_files_are_served_and_without_a_token(service):
    with httpx.Client(base_url=service.url, trust_env=False) as http:
        for path in ("/", "/console/main.js"):
            headers = http.get(path).raise_for_status().headers
            policy = set(headers["Content-Security-Policy"].split("; "))
            assert {"default-src 'none'", "script-src 'self'", "frame-ancestors 'none'"} <= policy
            assert headers["X-Content-Type-Options"] == "nosniff"
        for name in ("__init__.py", "__pycache__", "absent.js", "..%2Fsettings.py"):
            assert http.get(f"/console/{name}").status_code == 404


def test_wrong_token_is_refused_and_the_right_one_lasts_until_signing_out(
    page, enter, expect, service
):
    enter("snapshots", "wrong ✓")
    expect(page.get_by_role("alert")).to_contain_text("Wrong token")
    expect(page.get_by_role("tablist")).to_be_hidden()
    assert page.evaluate("sessionStorage.length") == 0

    page.get_by_label("Token").fill(service.token)
    page.keyboard.press("Enter")
    expect(page.get_by_role("tab", name="Snapshots")).to_be_focused()
    page.reload()
    expect(page.get_by_role("tree")).to_contain_text("base")
    assert service.token not in page.evaluate("JSON.stringify(localStorage) + document.cookie")

    press(page, "Sign out")
    expect(page.get_by_label("Token")).to_be_focused()
    assert page.evaluate("sessionStorage.length") == 0


def test_missing_permission_is_shown_and_the_other_panels_work(page, enter, expect, service):
    enter("ladder", service.http.post("/tokens", json={"principal": "agent"}).json()["token"])
    expect(page.get_by_role("alert")).to_contain_text("Query")
    expect(page.get_by_role("alert").locator(".fix")).not_to_be_empty()
    page.get_by_role("tab", name="Snapshots").click()
    expect(page.get_by_role("tree")).to_contain_text("base")
    page.get_by_role("tab", name="Playground").click()
    expect(page.get_by_label("Policy")).not_to_contain_text("trusted")
    submit(page, "Code", "print(6 * 7)")
    expect(part(page, "stdout")).to_contain_text("42")

    def revoke_first(route):  # any sooner, and a periodic refresh could take the button away
        service.http.delete("/tokens/agent").raise_for_status()
        route.continue_()

    page.route(lambda url: "/execute" in url, revoke_first)
    press(page, "Run")
    expect(page.get_by_label("Token")).to_be_visible()


def test_tree_shows_use_and_lineage_and_revokes_and_warms(page, enter, expect, service):
    rates = make(service, "rates")
    make(service, "taxes", parent="rates")
    service.client.map(["1"] * 3, snapshot="rates")
    enter("snapshots")
    row, child = (page.get_by_role("treeitem", name=name) for name in ("rates", "taxes"))
    expect(row.locator(".figure").last).to_have_text("3")
    expect(row).to_contain_text("MiB")
    row.click()
    expect(page.get_by_role("list", name="Ancestors").get_by_role("link")).to_have_text(["base"])
    expect(page.get_by_role("list", name="Descendants").get_by_role("link")).to_have_text(["taxes"])

    press(page, "Revoke")
    expect(page.get_by_role("dialog")).to_contain_text("1 descendant")
    page.keyboard.press("Enter")  # on Cancel
    expect(page.get_by_role("dialog")).to_have_count(0)
    assert service.http.get("/snapshots/rates").json()["state"] == "ready"
    press(page, "Revoke")
    press(page.get_by_role("dialog"), "Revoke")
    expect(page.get_by_role("status")).to_have_text("It is revoked.")
    expect(child).to_contain_text("revoked")

    press(page, "Reinstate")
    expect(page.get_by_role("status")).to_have_text("It is reinstated.")
    expect(row).to_contain_text("cold")
    press(page, "Warm")
    expect(row).to_contain_text("live")
    assert service.http.get(f"/snapshots/{rates['id']}").json()["live"]


def test_tree_of_thousands_draws_what_is_in_sight_and_works_by_keyboard(
    page, enter, expect, service
):
    base = service.http.get("/snapshots/base").json()
    many = [base]
    for n in range(1, 5001):
        parent = many[n - 1 if n < 128 else 0]["id"]
        many.append(
            base | {"id": f"{n:032x}", "name": f"s{n}", "names": [f"s{n}"], "parent": parent}
        )
    page.route("**/snapshots", lambda route: route.fulfill(json=many))
    enter("snapshots")
    tree, title = page.get_by_role("tree"), region(page, "Selected snapshot").locator("h3")
    expect(region(page, "Snapshot tree")).to_contain_text("5,001 snapshots")
    assert page.get_by_role("treeitem").count() < 100
    tree.press("End")
    expect(page.get_by_role("treeitem", selected=True)).to_be_in_viewport()
    expect(title).to_have_text("s5000")
    for key in ("ArrowLeft", "ArrowDown", "ArrowLeft", "ArrowDown"):  # up, to s1, fold it, past it
        tree.press(key)
    expect(title).to_have_text("s128")
    page.get_by_label("Filter").fill("s4321")
    expect(tree.locator(".name")).to_have_text(["base", "s4321"])


def test_markup_in_a_snapshots_name_stays_text(page, enter, expect, service):
    made = make(service, MARKUP)
    enter(f"snapshots/{made['id']}")
    expect(page.get_by_role("treeitem", selected=True).locator(".name")).to_have_text(MARKUP)
    press(page, "Revoke")
    expect(page.get_by_role("dialog")).to_contain_text(MARKUP)
    page.keyboard.press("Escape")
    press(page, "Run on it")
    press(page, "Run")
    expect(region(page, "Route").get_by_role("link")).to_have_text(MARKUP)
    page.get_by_role("tab", name="SPARQL").click()
    press(page, "Run")
    expect(page.get_by_role("cell", name=MARKUP)).to_be_visible()
    expect(page.locator("main img, main b")).to_have_count(0)
    assert page.evaluate("window.ran") is None


def test_runs_are_listed_with_why_each_went_to_its_rung(page, enter, expect, service):
    run = service.execute("1 / 0", labels={"job": MARKUP})
    enter("runs")
    row = page.get_by_role("row").filter(has_text=run.id[:8])
    expect(row).to_contain_text(MARKUP)
    expect(row.locator(".badge")).to_have_text("error")
    row.get_by_role("link", name=run.id[:8]).click()
    verdicts = region(page, "Route taken").get_by_role("listitem")
    expect(verdicts.filter(has_text="chosen")).to_contain_text("forkserver")
    expect(verdicts.filter(has_text="monty")).to_contain_text("NativeRuntime")


def test_a_workspace_is_listed_and_ended(page, enter, expect, service):
    workspace = service.client.workspace()
    enter("workspaces")
    row = page.get_by_role("row").filter(has_text=workspace.id)
    expect(row).to_contain_text("MiB")
    press(row, "End")
    press(page.get_by_role("dialog"), "End")
    expect(row).to_have_count(0)
    assert service.client.workspaces() == []


def test_network_shows_grants_and_their_use(page, enter, expect, service, internet):
    before = service.client.ontology().text
    service.client.apply_ontology(before + internet.turtle)
    service.execute(f"{GET}get('http://stock.test/'), get('http://other.test/')", policy="online")
    enter("network")
    expect(region(page, "Destinations")).to_contain_text("https://api.test")
    expect(region(page, "Reached").get_by_role("row", name="stock")).to_contain_text("admin")
    expect(region(page, "Refused")).to_contain_text("other.test:80")
    service.client.apply_ontology(before)


def test_principals_show_their_rights_and_one_token_is_revoked(page, enter, expect, service):
    secrets = [service.client.create_token("agent", expires_in_s=life) for life in (None, 900)]
    kept, revoked = (each["id"] for each in service.client.tokens()[-2:])
    enter("principals")
    expect(region(page, "Principals").get_by_role("row", name="agent")).to_contain_text("Execute")
    expect(page.get_by_role("row", name=kept)).to_contain_text("never")
    assert not any(secret in page.content() for secret in secrets)
    press(page.get_by_role("row", name=revoked), "Revoke")
    press(page.get_by_role("dialog"), "Revoke")
    expect(page.get_by_role("row", name=revoked)).to_have_count(0)
    assert service.client.tokens()[-1]["id"] == kept


def test_a_ban_leads_to_who_is_exposed_with_the_tree_highlighted(page, enter, expect, service):
    wg = service.client
    wg.create_snapshot("billing", packages=["leftpad==1.0"])
    wg.create_snapshot("patched", packages=["leftpad==1.1"])
    make(service, "monthly", parent="billing")
    exposed = wg.execute("", snapshot="monthly")
    wg.execute("", snapshot="patched")
    workspace = wg.workspace(snapshot="billing")
    enter("exposure")
    page.get_by_role("textbox", name="Package").fill("LeftPad")
    page.keyboard.press("Enter")
    marked = page.locator(".marked .name")
    expect(marked).to_have_count(3)
    expect(region(page, "Open workspaces that hold it")).to_contain_text(workspace.id)

    wg.apply_advisories(record(affected("leftpad", "introduced 0", "fixed 1.1"), summary=MARKUP))
    page.get_by_role("tab", name="Bans").click()
    expect(page.get_by_role("row", name="x_TEST-1")).to_contain_text(MARKUP)
    page.get_by_role("link", name="leftpad<=1.1,!=1.1").click()
    expect(marked).to_have_text(["billing", "monthly"])
    owners = region(page, "Who ran with it").get_by_role("cell")
    expect(owners).to_have_text(["admin", "1.0", "1"])
    expect(region(page, "Exposed runs").get_by_role("link")).to_have_text(
        [exposed.id[:8], "monthly"]
    )

    page.get_by_label("Version", exact=True).fill("about 1")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("about 1")
    expect(region(page, "Exposed runs")).to_be_hidden()

    page.get_by_role("tab", name="Bans").click()
    press(page, "Delete")
    press(page.get_by_role("dialog"), "Delete")
    expect(region(page, "Advisories")).to_contain_text("There are none")
    assert wg.snapshot("monthly")["state"] == "ready"


def test_a_version_shows_what_it_changed_and_an_earlier_one_is_restored(
    page, enter, expect, service
):
    text = service.client.ontology().text
    service.client.apply_ontology(f'{text}[] a :PackageBan ; :requirement "oldpad<2" .\n')
    enter("bans")
    expect(region(page, "Bans in the ontology").get_by_role("link")).to_have_text(["oldpad<2"])
    page.get_by_role("tab", name="Versions").click()
    versions = region(page, "Versions of the ontology").get_by_role("link")
    selected = region(page, "Selected version")
    versions.first.click()
    expect(selected).to_contain_text("oldpad<2")
    versions.nth(1).click()
    expect(selected.locator("h3")).to_have_text(versions.nth(1).inner_text())
    press(selected, "Restore")
    expect(part(page, "Bans")).to_contain_text("removed")
    assert service.client.ontology().text != text
    press(page.get_by_role("dialog"), "Restore")
    expect(page.get_by_role("status")).to_have_text("restored")
    assert service.client.ontology().text == text


def test_ladder_shows_availability_capabilities_reward_and_fix(page, enter, expect, service):
    enter("ladder")
    rungs = service.client.status()["rungs"]
    up, down = (
        page.get_by_role("row").filter(has=page.get_by_text(name, exact=True)).get_by_role("cell")
        for name in ("forkserver", "firecracker")
    )
    expect(up.nth(2)).to_have_text("available")
    assert float(up.nth(3).inner_text()) == pytest.approx(rungs["forkserver"]["reward"], abs=0.01)
    expect(up.locator(".chip")).to_have_text(rungs["forkserver"]["capabilities"])
    expect(down.nth(2)).to_have_text("unavailable")
    expect(down.last).to_contain_text(rungs["firecracker"]["fix"].replace("`", ""))


def test_playground_shows_output_a_plot_and_the_route(page, enter, expect):
    enter("playground")
    expect(page.get_by_label("Policy")).to_have_value("")
    submit(page, "Code", "import matplotlib.pyplot as plt\nplt.plot([1, 4, 9])\nprint('hi')\n6 * 7")
    expect(part(page, "stdout")).to_contain_text("hi")
    expect(part(page, "result")).to_contain_text("42")
    expect(part(page, "image").get_by_role("img")).not_to_have_js_property("naturalWidth", 0)
    route = region(page, "Route")
    expect(route.get_by_role("link")).to_have_text("plotting")
    expect(route.get_by_role("listitem").filter(has_text="chosen")).to_contain_text("forkserver")
    expect(route.get_by_role("listitem").filter(has_text="monty")).to_contain_text("NativeRuntime")

    submit(page, "Code", "1 / 0")
    expect(part(page, "stderr")).to_contain_text("ZeroDivisionError")
    page.get_by_label("Policy").select_option("strict")
    press(page, "Plan")
    expect(route.get_by_role("alert")).to_contain_text("HardwareIsolation")


def test_markup_in_output_stays_text_or_in_a_sandboxed_frame(elsewhere, page, enter, expect):
    script = "<script>top.ran = 1; document.querySelector('b').remove()</script>"
    html = (
        f'<b style="color: red">framed</b>{script}<link rel="preconnect" href="{elsewhere}">'
        f'<img src="{elsewhere}/x"><meta http-equiv="refresh" content="0; {elsewhere}">'
    )
    svg = f'<svg width="31" height="9">{script}<image href="{elsewhere}/x"/></svg>'
    enter("playground")
    submit(
        page,
        "Code",
        f"class Html:\n    def _repr_html_(self): return {html!r}\n"
        f"class Svg:\n    def _repr_svg_(self): return {svg!r}\n"
        f"display(Html(), Svg())\nprint({MARKUP!r})\nraise ValueError({MARKUP!r})",
    )
    expect(part(page, "stdout")).to_contain_text(MARKUP)
    expect(part(page, "stderr")).to_contain_text(f"ValueError: {MARKUP}")
    expect(page.locator("iframe")).to_have_attribute("sandbox", "")
    expect(page.frame_locator("iframe").locator("b")).to_have_css("color", "rgb(255, 0, 0)")
    expect(page.locator("main img")).to_have_js_property("naturalWidth", 31)
    expect(page.locator("main b, main svg, main script")).to_have_count(0)
    assert page.evaluate("window.ran") is None


def test_sparql_runs_a_named_query_as_it_is_and_edited(page, enter, expect):
    enter("sparql")
    expect(page.get_by_role("button", name="exposure Which")).to_be_visible()
    expect(page.get_by_role("button", name="superset Which")).to_be_hidden()
    page.get_by_text("The planner's own").click()
    expect(page.get_by_role("button", name="superset Which")).to_be_visible()
    page.get_by_role("button", name="ancestors What").press("Enter")
    page.get_by_label("$snapshot").fill("pandas")
    page.keyboard.press("Enter")
    names = region(page, "Answer").locator("td:nth-child(2)")
    expect(names).to_have_text(["numpy", "base"])
    submit(page, "Query", page.get_by_role("textbox", name="Query").input_value() + "LIMIT 1")
    expect(names).to_have_text(["numpy"])

    submit(page, "Query", "CONSTRUCT WHERE { :base :name ?name }")
    expect(region(page, "Answer").locator("pre")).to_contain_text('"base"')
    submit(page, "Query", "SELECT *\nWHERE { ?s ?p }")
    expect(page.get_by_role("alert")).to_contain_text("not valid SPARQL")
    expect(page.locator(".faulty-line")).to_have_text("2")


def test_ontology_editor_marks_an_error_shows_effects_and_applies(page, enter, expect, service):
    text = service.http.get("/ontology").text
    enter("ontology")
    expect(page.get_by_label("Turtle")).to_have_value(text)
    added = (
        ':reports a :WarmSnapshot ; :name "reports" ; :derivedFrom :base ; :imports "csv" .\n'
        ':boxed a :Policy ; :name "boxed" ; :requires :Confined, :NativeRuntime .\n'
    )
    submit(page, "Turtle", text + added.replace("derivedFrom", "derivedfrom"))
    expect(page.get_by_role("alert")).to_contain_text("Did you mean :derivedFrom?")
    expect(page.locator(".faulty-line")).to_have_text(str(text.count("\n") + 1))
    expect(page.locator(".faulty-line")).to_be_in_viewport()

    submit(page, "Turtle", text + added)
    expect(part(page, "Snapshots")).to_contain_text("reports")
    expect(part(page, "Statements")).to_contain_text(":boxed :requires :Confined, :NativeRuntime")
    expect(part(page, "Routes").get_by_role("row", name="boxed")).to_be_visible()
    assert service.http.get("/ontology").text == text
    press(page, "Apply")
    expect(page.get_by_role("status")).to_have_text("applied")
    assert service.http.get("/ontology").text == text + added

    page.get_by_role("tab", name="Playground").click()
    expect(page.get_by_label("Policy")).to_contain_text("boxed")


def test_ontology_editor_keeps_its_text_through_a_reload_and_a_conflict(
    page, enter, expect, service
):
    text = service.http.get("/ontology").text
    mine, theirs = f"{text}# mine\n", f"{text}# theirs\n"
    enter("ontology")
    paste(page, "Turtle", mine)
    service.http.put("/ontology", content=theirs).raise_for_status()
    page.on("dialog", lambda dialog: dialog.accept())
    page.reload()
    press(page, "Apply")
    expect(page.get_by_role("alert")).to_contain_text("# theirs")
    expect(page.get_by_label("Turtle")).to_have_value(mine)
    assert service.http.get("/ontology").text == theirs

    press(page, "Go on with my text")
    expect(page.get_by_role("status")).to_have_text("valid, not applied")
    press(page, "Discard")
    press(page.get_by_role("dialog"), "Discard")
    expect(page.get_by_label("Turtle")).to_have_value(theirs)


def test_every_panel_is_reached_by_keyboard_and_fits_a_narrow_window(page, enter, expect):
    page.set_viewport_size({"width": 360, "height": 700})
    enter("snapshots")
    for name, content in PANELS.items():
        expect(page.get_by_role("tab", name=name, selected=True)).to_be_focused()
        panel = page.get_by_role("tabpanel", name=name)
        expect(panel.locator(content).first).to_be_visible()
        too_wide = "all => all.filter(each => each.scrollWidth > each.clientWidth).length"
        assert page.locator("html, .card").evaluate_all(too_wide) == 0, name
        page.keyboard.press("ArrowRight")


def test_theme_follows_the_system_until_one_is_chosen(page):
    def brightness():
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        return sum(map(int, colour.strip("rgb()").split(","))) / 3

    page.goto("/")
    assert brightness() > 200
    page.emulate_media(color_scheme="dark")
    assert brightness() < 50
    press(page, "Theme: auto")
    page.reload()
    assert brightness() > 200
