import assert from "node:assert/strict";
import { after, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { launchChromium, setting } from "./support.js";

const url = setting("SERVER_URL");
const authorization = "Bearer alice";

const receipts = (mood) => fetch(`${url}/provider/receipts`, { method: "POST", body: mood });

const pay = (key) =>
  fetch(`${url}/payments`, {
    method: "POST",
    headers: { authorization, "idempotency-key": key, "content-type": "application/json" },
    body: JSON.stringify({ item: "tea", card: "tok_visa" }),
  });

// The order's state, and how often the provider has done each thing for it.
async function books(order) {
  const all = await (await fetch(`${url}/books`, { headers: { authorization } })).json();
  const count = (kind) => all[kind].filter((entry) => entry.order === order).length;
  const { state } = all.orders.find(({ id }) => id === order);
  return { state, charges: count("charges"), refunds: count("refunds"), receipts: count("receipts") };
}

// One stuck payment for each test.
await receipts("fail");
const orders = {};
for (const key of ["read", "undo", "close", "resolve", "resume"]) {
  orders[key] = (await (await pay(key)).json()).order;
}

const browser = await launchChromium();
after(() => browser.close());

async function visit(role, options = {}) {
  const page = await (await browser.newContext({ javaScriptEnabled: false, ...options })).newPage();
  page.setDefaultTimeout(60_000);
  await page.goto(`${url}/console`);
  if (role) await follow(page, page.getByRole("button", { name: role }));
  return page;
}

const follow = (page, control) => Promise.all([page.waitForEvent("load"), control.click()]);
const link = (page, name) => page.getByRole("link", { name, exact: true });
const text = (page) => page.getByRole("main").innerText();

// Loads the page again until its badge shows `state`.
async function until(page, state) {
  const address = page.url().split("?")[0];
  for (let tries = 0; tries < 240; tries++) {
    await page.goto(address);
    if ((await page.locator(".heading .badge").textContent()) === state) return;
    await sleep(250);
  }
  assert.fail(`it is not ${state}: ${await text(page)}`);
}

async function find(role, order, options) {
  const page = await visit(role, options);
  await page.getByLabel("Label or id").fill(String(order));
  await follow(page, page.getByRole("button", { name: "Search" }));
  assert.equal(await page.locator("table.operations tbody tr").count(), 1);
  await follow(page, link(page, `order ${order}`));
  await until(page, "Parked");
  return page;
}

// Fills in the verb's form, and sends it from the keyboard.
async function confirm(page, fields = {}) {
  for (const [name, value] of Object.entries(fields)) await page.locator(`[name=${name}]`).fill(value);
  await page.getByLabel("Reason").fill("Ticket <b>7</b>");
  await Promise.all([page.waitForEvent("load"), page.keyboard.press("Enter")]);
}

test("a visitor who is not signed in sees nothing", async () => {
  const address = (await find("On call", orders.read)).url();
  const page = await visit();
  for (const target of [`${url}/console`, address, `${url}/console/api/operations`]) {
    await page.goto(target);
    assert.equal(page.url(), `${url}/staff`);
  }
});

test("a reader on a phone sees the failure, but no value and no verb", async () => {
  const page = await find("Support", orders.read, { viewport: { width: 320, height: 640 } });
  assert.match(await text(page), /then\/receipt failed[^]*answered 503[^]*not act on it/);
  assert.doesNotMatch(await text(page), /tok_visa/);
  assert.equal(await link(page, "Undo").count(), 0);
  assert.ok(await page.evaluate(() => document.documentElement.scrollWidth <= 320));

  // The form that an operator has opened does not work for a reader either.
  const form = await find("On call", orders.read);
  assert.match(await text(form), /tok_visa/);
  await follow(form, link(form, "Undo"));
  await form.context().addCookies([{ name: "staff", value: "support", url }]);
  const [refusal] = await Promise.all([form.waitForResponse(/undo/), confirm(form)]);
  assert.equal(refusal.status(), 403);
  await until(page, "Parked");
});

test("undo refunds the charge and cancels the order", async () => {
  const page = await find("On call", orders.undo);
  await follow(page, link(page, "Undo"));
  assert.match(await text(page), /has been told that it succeeded/);
  await confirm(page);
  await until(page, "Undone");
  assert.match(await text(page), /on-call[^]*Ticket <b>7<\/b>/);
  assert.deepEqual(await books(orders.undo), { state: "cancelled", charges: 1, refunds: 1, receipts: 0 });
  assert.equal((await pay("undo")).status, 410);
});

test("close runs nothing, and gives a late retry the operator's response", async () => {
  const page = await find("On call", orders.close);
  await follow(page, link(page, "Close"));
  await confirm(page, { status: "200", body: '{"settled":"by hand"}' });
  await until(page, "Closed");
  assert.deepEqual(await (await pay("close")).json(), { settled: "by hand" });
  assert.deepEqual(await books(orders.close), { state: "paid", charges: 1, refunds: 0, receipts: 0 });
});

test("a late resume offers to resolve the step, which then does not run", async () => {
  const page = await find("On call", orders.resolve);
  await follow(page, link(page, "Resume"));
  assert.match(await text(page), /provider may have forgotten/);
  await follow(page, link(page, "It took effect: resolve the step first"));
  assert.equal(await page.locator("[name=step]").inputValue(), "then/receipt");
  await confirm(page, { step: "reciept", value: "null" });
  await until(page, "Parked");

  // That name had a slip in it.
  await follow(page, link(page, "Withdraw"));
  await confirm(page);
  await until(page, "Parked");
  assert.match(await text(page), /withdrew the value of/);
  assert.equal(await link(page, "Withdraw").count(), 0);
  await follow(page, link(page, "Resolve"));
  await confirm(page, { value: "null" });
  await until(page, "Parked");
  await follow(page, link(page, "Resume"));
  await confirm(page);
  await until(page, "Finished");
  assert.deepEqual(await books(orders.resolve), { state: "paid", charges: 1, refunds: 0, receipts: 0 });
});

test("resume sends the receipt once the provider is back", async () => {
  const page = await find("On call", orders.resume);
  await receipts("work");
  await follow(page, link(page, "Resume"));
  await confirm(page);
  await until(page, "Finished");
  assert.deepEqual(await books(orders.resume), { state: "paid", charges: 1, refunds: 0, receipts: 1 });
});
