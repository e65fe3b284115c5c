import assert from "node:assert/strict";
import { after, test } from "node:test";
import { launchChromium, setting } from "./support.js";

const url = setting("SERVER_URL");
const browser = await launchChromium();
after(() => browser.close());

const press = (page, name) => page.getByRole("button", { name, exact: true }).click();
const follow = (page, name) => page.getByRole("link", { name, exact: true }).click();
const says = (page, text) => page.getByRole("status").getByText(text).waitFor();

async function open(address) {
  const page = await browser.newPage();
  page.setDefaultTimeout(60_000);
  page.on("pageerror", (error) => assert.fail(error));
  await page.goto(address);
  return page;
}

async function order(t, shop = url) {
  const page = await open(shop);
  t.after(() => page.close());
  await press(page, "Order a ticket");
  await says(page, "not paid");
  return page;
}

async function pay(page, method) {
  await page.getByLabel(method).check();
  await press(page, "Pay");
}

// What the bank says of the latest payments, the newest first.
async function statement(count, shop = url) {
  const html = await (await fetch(`${shop}/provider/bank`)).text();
  return Array.from(html.matchAll(/€42\.00<p>(.*?)<\/form>/gs), (match) => match[1]).slice(0, count);
}

test("a customer who approves comes back to a paid order, even with no webhook", async (t) => {
  const page = await order(t);
  const isSet = page.waitForResponse((response) => response.request().postData() === "never");
  await page.getByLabel("webhooks").selectOption("never");
  await isSet;
  await pay(page, "3-D Secure");
  await press(page, "Approve");
  await says(page, "The seat is yours");
  assert.deepEqual(await statement(1), ["It is paid."]);
  assert.equal(await (await fetch(`${url}/provider/webhooks`)).text(), "never");
  await fetch(`${url}/provider/webhooks`, { method: "POST", body: "twice" });
});

test("a customer who declines can pay with another card", async (t) => {
  const page = await order(t);
  await pay(page, "3-D Secure");
  await press(page, "Decline");
  await says(page, "did not go through");
  await pay(page, "works at once");
  await says(page, "The seat is yours");
  assert.deepEqual(await statement(2), ["It is paid.", "No money was taken."]);
});

test("paying another way makes the bank's old page useless", async (t) => {
  const page = await order(t);
  const address = page.url();
  await pay(page, "3-D Secure");
  await page.getByRole("button", { name: "Approve" }).waitFor();

  const other = await open(address);
  await says(other, "approve this payment");
  await press(other, "Pay another way");
  await pay(other, "works at once");
  await says(other, "The seat is yours");
  await other.close();

  await press(page, "Approve");
  await says(page, "The seat is yours");
  assert.deepEqual(await statement(2), ["It is paid.", "No money was taken."]);
});

test("a customer who goes back can return to the bank", async (t) => {
  const page = await order(t);
  await pay(page, "3-D Secure");
  await page.getByRole("button", { name: "Approve" }).waitFor();
  const status = page.waitForResponse(/\/orders\/\d+$/);
  await page.goBack();
  assert.notEqual((await (await status).json()).state, "unpaid");
  await follow(page, "Continue at your bank");
  await press(page, "Approve");
  await says(page, "The seat is yours");
});

test("the page follows a debit until the bank settles it", async (t) => {
  const page = await order(t);
  await pay(page, "bank debit");
  await says(page, "while the debit clears");
  const bank = await open(`${url}/provider/bank`);
  await press(bank, "Approve");
  await says(page, "The seat is yours");
  await bank.close();
});

test("the payment of a customer who walks away is cancelled", async (t) => {
  const hurried = setting("HURRIED_URL");
  const page = await order(t, hurried);
  const address = page.url();
  await pay(page, "3-D Secure");
  await follow(page, "Walk away");
  await page.goto(address);
  await says(page, "not paid");
  assert.deepEqual(await statement(9, hurried), ["No money was taken."]);
});
