// What the console's tests do to the payments example and to its pages.
import assert from "node:assert/strict";
import { after } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { launchChromium, setting } from "./support.js";

export const url = setting("SERVER_URL");
export const authorization = "Bearer alice";

export const receipts = (mood) => fetch(`${url}/provider/receipts`, { method: "POST", body: mood });

export const pay = (key) =>
  fetch(`${url}/payments`, {
    method: "POST",
    headers: { authorization, "idempotency-key": key, "content-type": "application/json" },
    body: JSON.stringify({ item: "tea", card: "tok_visa" }),
  });

// The order's state, and how often the provider has done each thing for it.
export async function books(order) {
  const all = await (await fetch(`${url}/books`, { headers: { authorization } })).json();
  const count = (kind) => all[kind].filter((entry) => entry.order === order).length;
  const { state } = all.orders.find(({ id }) => id === order);
  return { state, charges: count("charges"), refunds: count("refunds"), receipts: count("receipts") };
}

const browser = await launchChromium();
after(() => browser.close());

export async function visit(role, options = {}) {
  const page = await (await browser.newContext({ javaScriptEnabled: false, ...options })).newPage();
  page.setDefaultTimeout(60_000);
  await page.goto(`${url}/console`);
  if (role) await follow(page, page.getByRole("button", { name: role }));
  return page;
}

export const follow = (page, control) => Promise.all([page.waitForEvent("load"), control.click()]);
export const link = (page, name) => page.getByRole("link", { name, exact: true });
export const text = (page) => page.getByRole("main").innerText();

// Loads the page again until its badge shows `state`.
export async function until(page, state) {
  const address = page.url().split("?")[0];
  for (let tries = 0; tries < 240; tries++) {
    await page.goto(address);
    if ((await page.locator(".heading .badge").textContent()) === state) return;
    await sleep(250);
  }
  assert.fail(`it is not ${state}: ${await text(page)}`);
}

export async function search(page, words) {
  await page.getByRole("searchbox").fill(words);
  await follow(page, page.getByRole("button", { name: "Search" }));
}

// Goes to `control` with the Tab key, types `words` there, and presses Enter.
export async function press(page, control, words = "") {
  const focused = control.and(page.locator(":focus"));
  for (let tabs = 0; !(await focused.count()); tabs++) {
    assert.ok(tabs < 40, `Tab does not reach ${control}`);
    await page.keyboard.press("Tab");
  }
  await page.keyboard.type(words);
  await Promise.all([page.waitForEvent("load"), page.keyboard.press("Enter")]);
}

export async function find(role, order, options) {
  const page = await visit(role, options);
  await search(page, String(order));
  assert.equal(await page.locator("table.operations tbody tr").count(), 1);
  await follow(page, link(page, `order ${order}`));
  await until(page, "Parked");
  return page;
}

// Fills in the verb's form, and sends it from the keyboard.
export async function confirm(page, fields = {}) {
  for (const [name, value] of Object.entries(fields)) await page.locator(`[name=${name}]`).fill(value);
  await page.getByLabel("Reason").fill("Ticket <b>7</b>");
  await Promise.all([page.waitForEvent("load"), page.keyboard.press("Enter")]);
}
