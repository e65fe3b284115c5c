import assert from "node:assert/strict";
import { after, test } from "node:test";
import { launchChromium, setting } from "./support.js";

const url = setting("SERVER_URL");
const browser = await launchChromium();
after(() => browser.close());

// A new page is a new visitor, with no orders.
async function visit() {
  const page = await browser.newPage({ viewport: { width: 980, height: 600 } });
  page.setDefaultTimeout(60_000);
  await page.goto(url);
  return page;
}

const rows = (page, table) =>
  page.$$eval(`#${table} tr`, (rows) => rows.map((row) => [...row.cells].map((cell) => cell.textContent)));

async function paid(page) {
  await page.getByText("Paid.").waitFor();
  const named = ([, , key, status, replay]) => ({ key, answer: `${status} ${replay}`.trim() });
  const tries = (await rows(page, "tries")).map(named);
  return {
    keys: new Set(tries.map(({ key }) => key)),
    answers: tries.map(({ answer }) => answer),
    orders: await rows(page, "orders"),
  };
}

test("a double click sends one key twice and makes one order", async () => {
  const page = await visit();
  await page.dblclick("#pay");
  const { keys, answers, orders } = await paid(page);
  assert.deepEqual(answers.filter((answer) => answer !== "409").sort(), ["201", "201 replayed"]);
  assert.deepEqual([keys.size, orders.length], [1, 1]);
});

test("a lost response makes two orders without protection, and one with it", async () => {
  const page = await visit();
  await page.getByLabel("Lose the first response").check();
  await page.getByLabel("Turn protection off").check();
  await page.getByLabel("Product").fill("teapot");
  await page.getByLabel("Quantity").fill("1");
  await page.click("#pay");
  await paid(page);

  await page.click("#new");
  await page.getByLabel("Turn protection off").uncheck();
  await page.getByLabel("Product").fill("kettle");
  await page.click("#pay");
  const { keys, answers, orders } = await paid(page);
  assert.deepEqual(answers, ["lost", "201", "lost", "201 replayed"]);
  assert.deepEqual(orders.map(([, product]) => product), ["teapot", "teapot", "kettle"]);
  assert.equal(keys.size, 2);

  // This is how docs/images/checkout.png is made.
  if (process.env.SCREENSHOT) await page.screenshot({ path: process.env.SCREENSHOT, fullPage: true });
});

test("a reload before the answer resumes with the same key", async () => {
  const page = await visit();
  let deliver;
  const delivered = new Promise((resolve) => (deliver = resolve));
  let posts = 0;
  await page.route("**/api/orders", async (route) => {
    if (route.request().method() !== "POST" || posts++ > 0) return route.continue();
    // The server gets the first order, and the page never gets its answer.
    await route.fetch();
    deliver(route.request().headers()["idempotency-key"]);
  });
  await page.click("#pay");
  const key = await delivered;
  await page.reload();

  const { keys, answers, orders } = await paid(page);
  assert.deepEqual([[...keys], answers, orders.length], [[key], ["201 replayed"], 1]);
});

test("when every try fails the key is kept, and Pay asks again with it", async () => {
  const page = await visit();
  await page.route("**/api/orders", async (route) => {
    await route.fetch();
    await route.abort("connectionreset");
  });
  await page.click("#pay");
  await page.getByText("No answer yet").waitFor();
  assert.ok(await page.isDisabled("#new"));

  await page.unrouteAll({ behavior: "wait" });
  await page.click("#pay");
  const { keys, answers, orders } = await paid(page);
  assert.deepEqual(answers, ["lost", "lost", "lost", "201 replayed"]);
  assert.deepEqual([keys.size, orders.length], [1, 1]);
});

test("a second purchase of the same thing is a second order, and its name stays text", async () => {
  const page = await visit();
  await page.getByLabel("Product").fill("<b>tea</b> & cake");
  await page.click("#pay");
  await paid(page);
  await page.click("#new");
  await page.click("#pay");
  const { orders } = await paid(page);
  assert.deepEqual(orders.map(([, product]) => product), Array(2).fill("<b>tea</b> & cake"));
});
