import assert from "node:assert/strict";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { connect, createServer } from "node:net";
import { after, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { launchChromium, setting } from "./support.js";

// The browser reaches the club through this proxy, which can keep back the answer to the next POST.
// Playwright's own routes would turn off the cache that Back relies on.
let holdsNextAnswer = false;
const proxy = createServer((client) => {
  const server = connect(new URL(setting("SERVER_URL")).port, "127.0.0.1");
  client.on("data", (bytes) => {
    if (!holdsNextAnswer || !bytes.includes("POST /")) return;
    holdsNextAnswer = false;
    server.unpipe(client);
  });
  client.on("error", () => {}).on("close", () => server.destroy());
  server.on("error", () => client.destroy());
  client.pipe(server).pipe(client);
});
await once(proxy.listen(0, "127.0.0.1").unref(), "listening");

const url = `http://127.0.0.1:${proxy.address().port}`;
const browser = await launchChromium();
after(() => browser.close());

// A new visitor at the form. `posts` gets a line for each POST that is answered or dropped.
async function visit(base) {
  const page = await (await browser.newContext({ javaScriptEnabled: false })).newPage();
  page.setDefaultTimeout(60_000);
  const posts = [];
  page.on("requestfailed", (request) => request.method() === "POST" && posts.push("dropped"));
  page.on("response", (response) => {
    const mark = response.headers()["idempotent-replayed"] ? " replayed" : "";
    if (response.request().method() === "POST") posts.push(`${response.status()}${mark}`);
  });
  await page.goto(`${url}${base}/join`);
  return { page, posts };
}

const token = (page) => page.locator("[name=token]").inputValue();

const follow = (page, name) => Promise.all([page.waitForEvent("load"), page.getByRole("link", { name }).click()]);

async function submit(page, name) {
  await page.getByLabel("Name").fill(name);
  await Promise.all([page.waitForEvent("load"), page.getByRole("button").click()]);
}

// The first click's handler has started by the second click, and the browser has not had its answer.
async function doubleClick(page, name, meanwhile) {
  await page.getByLabel("Name").fill(name);
  const { x, y } = await page.getByRole("button").boundingBox();
  holdsNextAnswer = true;
  await page.mouse.click(x + 5, y + 5);
  for (let tries = 0; !readFileSync(setting("SERVER_LOG"), "utf8").includes(`admitting "${name}"`); tries++) {
    assert.ok(tries < 1200, "the first click never reached its handler");
    await sleep(50);
  }
  await meanwhile?.();
  await Promise.all([page.waitForEvent("load"), page.mouse.click(x + 5, y + 5)]);
}

async function home(page, name) {
  return {
    visitor: await page.locator("#visitor").textContent(),
    flash: await page.getByRole("status").count(),
    copies: (await page.getByRole("listitem").allTextContents()).filter((text) => text === name).length,
  };
}

const joined = (name, flash = 1) => ({ visitor: `Signed in as ${name}.`, flash, copies: 1 });

for (const base of ["/cookies", "/sessions"]) {
  test(`${base}: the login and the flash message survive a double click, and a reload adds nothing`, async () => {
    const { page, posts } = await visit(base);
    // The second time there is a login to replace.
    for (const name of [`<b>Ada</b> ${base}`, `Grace ${base}`]) {
      await page.goto(`${url}${base}/join`);
      await doubleClick(page, name);
      assert.deepEqual(posts.splice(0), ["dropped", "303 replayed"]);
      assert.deepEqual(await home(page, name), joined(name));
      await page.reload();
      assert.deepEqual(await home(page, name), joined(name, 0));
    }
  });

  test(`${base}: after Back, the same form is a replay and a changed one gets a readable page`, async () => {
    const [{ page, posts }, name] = [await visit(base), `Bob ${base}`];
    await submit(page, name);
    await page.goBack();
    await submit(page, name);
    const { visitor, copies } = await home(page, name);
    assert.deepEqual([visitor, copies], [`Signed in as ${name}.`, 1]);

    await page.goBack();
    await submit(page, `Not ${name}`);
    assert.equal(await page.getByRole("heading").textContent(), "This form was already sent");
    assert.deepEqual(posts, ["303", "303 replayed", "422"]);

    await follow(page, "Start a new form");
    await submit(page, `Not ${name}`);
    assert.deepEqual(await home(page, `Not ${name}`), joined(`Not ${name}`));
  });

  test(`${base}: a form from "Start a new form" keeps its key after Back, and so does the old one`, async () => {
    for (const failsFirst of [true, false]) {
      const [{ page }, name] = [await visit(base), `Liz ${base} ${failsFirst}`];
      // The changed form is then sent from the very URL that it posts to.
      if (failsFirst) await submit(page, "L");
      await submit(page, name);
      await page.goBack();
      await submit(page, `Not ${name}`);
      await follow(page, "Start a new form");
      await submit(page, `Not ${name}`);
      await page.goBack();
      await submit(page, `Not ${name}`);
      assert.equal((await home(page, `Not ${name}`)).copies, 1);

      // Past the new form and the refusal, which the cache may have lost.
      const history = await page.context().newCDPSession(page);
      const { entries, currentIndex } = await history.send("Page.getNavigationHistory");
      const entryId = entries[currentIndex - 3].id;
      await Promise.all([page.waitForEvent("load"), history.send("Page.navigateToHistoryEntry", { entryId })]);
      await submit(page, name);
      assert.equal((await home(page, name)).copies, 1);
    }
  });

  test(`${base}: a form keeps its key although a second tab opens its page`, async () => {
    const [{ page }, name] = [await visit(base), `Max ${base}`];
    await submit(page, name);
    await (await page.context().newPage()).goto(`${url}${base}/join`);
    await page.goBack();
    await submit(page, name);
    assert.equal((await home(page, name)).copies, 1);
  });

  test(`${base}: the refusal page's home link stays in this app`, async () => {
    const [{ page }, name] = [await visit(base), `Ned ${base}`];
    await submit(page, name);
    await page.goBack();
    await submit(page, `Not ${name}`);
    await follow(page, "Go to the home page");
    assert.deepEqual([page.url(), await home(page, name)], [`${url}${base}`, joined(name, 0)]);
  });

  test(`${base}: a form keeps its key although its page is opened again`, async () => {
    const [{ page }, name] = [await visit(base), `Kim ${base}`];
    const first = await token(page);
    // If the cache has lost the page, this keeps Firefox from putting old entries beside a new key.
    assert.equal(await page.locator("form").getAttribute("autocomplete"), "off");
    await doubleClick(page, name);
    await follow(page, "Join the club");
    assert.notEqual(await token(page), first);
    await page.goBack();
    await page.goBack();
    await submit(page, name);
    assert.equal((await home(page, name)).copies, 1);
  });

  test(`${base}: an old form that is sent again leaves a newer login alone`, async () => {
    const [{ page }, first, second] = [await visit(base), `Ida ${base}`, `Joe ${base}`];
    const oldTab = await page.context().newPage();
    await oldTab.goto(`${url}${base}/join?old`);
    await submit(oldTab, first);
    await submit(page, second);
    await oldTab.goBack();
    await submit(oldTab, first);
    const { visitor, copies } = await home(oldTab, first);
    assert.deepEqual([visitor, copies], [`Signed in as ${second}.`, 1]);
  });

  test(`${base}: a form that failed is reloaded, and then corrected under the same key`, async () => {
    const [{ page, posts }, name] = [await visit(base), `Eve ${base}`];
    const first = await token(page);
    await submit(page, "E");
    await page.reload();
    assert.match(await page.getByRole("alert").textContent(), /2 to 40/);
    assert.equal(await token(page), first);
    await submit(page, name);
    assert.deepEqual(posts, ["422", "422", "303"]);
    assert.deepEqual(await home(page, name), joined(name));

    // Back leads to the answer to a POST, whose reload would never bring a new key.
    await page.goBack();
    await submit(page, `Not ${name}`);
    await follow(page, "Start a new form");
    await submit(page, `Not ${name}`);
    assert.deepEqual(await home(page, `Not ${name}`), joined(`Not ${name}`));
  });

  test(`${base}: after a typo is fixed in mid-flight, the page's advice brings the login`, async () => {
    const [{ page }, name] = [await visit(base), `Typo ${base}`];
    await doubleClick(page, name, async () => {
      await page.keyboard.press("Shift+Tab");
      await page.keyboard.insertText("Fixed");
    });
    assert.match(await page.textContent("body"), /first version went through.*go back and send the form exactly/);
    await page.goBack();
    await submit(page, name);
    assert.deepEqual(await home(page, name), joined(name));
  });
}
