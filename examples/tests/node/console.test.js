import assert from "node:assert/strict";
import { test } from "node:test";
import {
  books, confirm, find, follow, link, pay, press, receipts, search, text, until, url, visit,
} from "./console-page.js";

// One stuck payment for each test.
await receipts("fail");
const orders = {};
for (const key of ["read", "undo", "close", "resolve", "resume", "keyboard"]) {
  orders[key] = (await (await pay(key)).json()).order;
}

test("a visitor who is not signed in sees nothing", async () => {
  const address = (await find("On call", orders.read)).url();
  const page = await visit();
  for (const target of [`${url}/console`, address, `${url}/console/api/operations`]) {
    await page.goto(target);
    assert.equal(page.url().split("?")[0], `${url}/staff`);
  }
});

test("the sign-in keeps the link, leads to no other site, and can be left", async () => {
  const address = `${url}/console/operations?q=${orders.read}&stage=any`;
  const page = await visit();
  const links = [
    [address, address],
    [`${url}/console/`, `${url}/console/`],
    [`${url}/staff?next=//127.0.0.1:${new URL(url).port}/books`, `${url}/console`],
  ];
  for (const [wanted, reached] of links) {
    await page.goto(wanted);
    await follow(page, page.getByRole("button", { name: "On call" }));
    assert.equal(page.url(), reached);
    await follow(page, page.getByRole("button", { name: "Sign out" }));
    await page.goto(address);
    assert.match(await text(page), /Sign in to the console/);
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

test("support finds that order after its end, with who undid it", async () => {
  const page = await visit("Support");
  await search(page, `#${orders.undo}`);
  assert.match(await page.locator("table.operations").innerText(), /Undone/);
  await follow(page, link(page, `order ${orders.undo}`));
  assert.match(await text(page), /charge was recorded[^]*on-call had it undone[^]*undo\/refund was recorded[^]*It was undone/);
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
  assert.match(await text(page), /provider may have forgotten[^]*If then\/receipt took effect/);
  assert.doesNotMatch(await text(page), /second charge/);
  await follow(page, link(page, "It took effect: resolve the step first"));
  assert.equal(await page.locator("[name=step]").inputValue(), "then/receipt");
  await confirm(page, { step: "reciept", value: "null" });
  assert.match(await text(page), /stands at the step "then\/receipt"/);
  await confirm(page, { step: "receipt" });
  await until(page, "Parked");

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

test("a payment is found and resumed by keyboard alone", async () => {
  await find("Support", orders.keyboard);
  const page = await visit();
  await press(page, page.getByRole("button", { name: "On call" }));
  await press(page, page.getByRole("searchbox"), String(orders.keyboard));
  await press(page, link(page, `order ${orders.keyboard}`));
  await press(page, link(page, "Resume"));
  await press(page, page.getByLabel("Reason"), "The provider is back.");
  for (let tries = 0; tries < 240 && (await link(page, "Refresh").count()); tries++) {
    await press(page, link(page, "Refresh"));
  }
  assert.equal(await page.locator(".heading .badge").textContent(), "Finished");
  assert.equal((await books(orders.keyboard)).receipts, 1);
});
