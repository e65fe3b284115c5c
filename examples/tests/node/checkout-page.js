// Drives the checkout's page.

import { after, afterEach } from "node:test";
import { launchChromium, setting } from "./support.js";

const browser = await launchChromium();
after(() => browser.close());
afterEach(() => Promise.all(browser.contexts().map((context) => context.close())));

// A new page is a new visitor, with no orders.
export async function visit(viewport = { width: 980, height: 600 }) {
  const page = await browser.newPage({ viewport });
  page.setDefaultTimeout(60_000);
  // A first list that came late could show an order which the test means to hide from the page.
  await Promise.all([page.waitForResponse("**/api/orders"), page.goto(setting("SERVER_URL"))]);
  return page;
}

export const rows = (page, table) =>
  page.$$eval(`#${table} tr`, (rows) => rows.map((row) => [...row.cells].map((cell) => cell.textContent)));

// Waits until the purchase's message is this text, or matches this pattern.
export const outcome = (page, wanted) =>
  page.waitForFunction((wanted) => {
    const text = document.getElementById("outcome").textContent;
    return wanted.test ? wanted.test(text) : text === wanted;
  }, wanted);

// Waits for "Paid." and for at least this many orders.
export async function paid(page, orders = 1) {
  await page.locator("#orders tr").nth(orders - 1).waitFor();
  await outcome(page, "Paid.");
  const tries = await rows(page, "tries");
  return {
    keys: new Set(tries.map(([, , , , key]) => key)),
    answers: tries.map(([status, replay]) => `${status} ${replay}`.trim()),
    orders: await rows(page, "orders"),
  };
}

// Saves a picture if SCREENSHOTS names a directory.
export async function screenshot(page, name) {
  const directory = process.env.SCREENSHOTS;
  if (directory) await page.screenshot({ path: `${directory}/${name}.png`, fullPage: true });
}
